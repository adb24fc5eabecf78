"""Replayed steps. On the CPU, a tape of operations stands in for a CUDA graph."""

import random

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pbprior.compute import graphs
from pbprior.data.module import SplitDataModule
from pbprior.leak_audit import own_priors, require_no_leak
from pbprior.method import procedure
from pbprior.method.stages import Stages
from pbprior.networks import FullyConnected, SmallCNN
from tests.support import CPU, quick_settings, quiet_trainers, slow_except


class Tape(TorchDispatchMode):
    """Like a graph, it keeps the numbers and the outside tensors of its one recorded call."""

    def __init__(self, work):
        super().__init__()
        self.work, self.calls, self.replays = work, [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace != "profiler":
            self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        if not self.calls:
            with self:
                self.result = self.work()
            return self.result
        self.replays, made = self.replays + 1, {}

        def current(tensor):
            return made.get(id(tensor), tensor)

        with torch.no_grad():
            for func, args, kwargs, old in self.calls:
                args, kwargs = tree_map_only(torch.Tensor, current, (args, kwargs))
                made |= zip(
                    map(id, tree_leaves(old)), tree_leaves(func(*args, **kwargs)), strict=True
                )
        return made[id(self.result)]


@pytest.fixture
def tapes(monkeypatch):
    found = []
    monkeypatch.setattr(
        graphs, "capture", lambda work, _: found.append(Tape(work)) or found[-1].replay
    )
    return found


SETUPS = {
    "dense": {"posterior": {"steps": 100, "warm_up": 0.3, "cross_entropy": 0.3}},
    "mirrored": {
        "sgd": {
            "optimizer": "adamw",
            "learning_rate": 0.01,
            "schedule": "one-cycle",
            "augment": {"shift": 1},
        },
        "prior": {"kind": "continued", "order": "mirrored", "epochs": 1, "per_tensor": True},
        "posterior": {"steps": 40, "start": "sgd", "train_mean": False},
    },
}


def stages(digits, setup, accelerator="cpu", cuda_graphs=True):
    data = SplitDataModule(str(digits), batch_size=32)
    torch.manual_seed(0)
    network = FullyConnected(data.input_shape, 10, [16], dropout=0.1)
    network = network if setup == "dense" else SmallCNN(data.input_shape, 10, [[4]])
    settings = quick_settings(cuda_graphs=cuda_graphs, **SETUPS[setup])
    return Stages(network, data, settings, quiet_trainers(max_epochs=1, accelerator=accelerator))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("setup", slow_except(SETUPS, "mirrored"))
def test_replayed_steps_give_the_result_of_a_run_without_graphs(digits, setup, tapes):
    """To rounding, since a replayed optimiser is fused and keeps its rate in float32."""
    eager = procedure.certify(stages(digits, setup, cuda_graphs=False))
    assert not tapes
    replayed = procedure.certify(stages(digits, setup))
    assert len(tapes) >= 3
    assert sum(tape.replays for tape in tapes) > 30
    weights = (run.sgd.trained.state_dict() for run in (eager, replayed))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
    assert replayed.rows[0].kl == pytest.approx(eager.rows[0].kl, rel=1e-4)
    assert replayed.rows[0].counts == eager.rows[0].counts


@pytest.mark.parametrize(
    "change",
    [lambda x: x * random.random(), lambda x: x / x.max().item(), lambda x: x[x > 0], torch.neg],
)
def test_only_a_step_that_a_graph_would_not_freeze_is_captured(tapes, change):
    layer = nn.Linear(1, 1)
    replayer = graphs.GraphedStep(lambda x: layer(change(x).sum(0, keepdim=True)), CPU)
    for _ in range(6):
        replayer(torch.ones(3))
    assert len(tapes) == (change is torch.neg)


@pytest.mark.gpu
@pytest.mark.parametrize("setup", SETUPS)
def test_cuda_graphs_keep_the_bound_and_the_audit(digits, setup, monkeypatch):
    captured, capture = [], graphs.capture
    monkeypatch.setattr(graphs, "capture", lambda *a: captured.append(capture(*a)) or captured[-1])
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    eager, replayed = (procedure.certify(stages(digits, setup, "cuda", on)) for on in (False, True))
    assert captured
    assert None not in captured
    assert replayed.rows[0].bound == pytest.approx(eager.rows[0].bound, abs=0.05)
    found = stages(digits, setup, "cuda")
    require_no_leak(own_priors(found.network, found.settings, found.trainers), found.data, [0.5])
