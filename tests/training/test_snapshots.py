import copy

import pytest
import torch
from lightning import Trainer
from torch.nn import functional

from pbprior import PBPriorError, SGDModule, SplitDataModule
from pbprior.callbacks import SnapshotCallback
from pbprior.data import orders
from pbprior.networks import FullyConnected, SmallCNN
from pbprior.training.recipe import one_cycle
from tests.support import same_tensors, stored_run, stored_weights


def run_sgd(network, data, folder, ks, sgd=None, **trainer):
    """The certificate, and the stored weights of SGD by k. Those of w_T are under None."""
    sections = {"sgd": sgd or {}, "trainer": trainer, "posterior": {"steps": 0}}
    found = stored_run(network, data, folder, ks=ks, monte_carlo={"max_trials": 1}, **sections)
    weights = {k: stored_weights(folder, f"k{float(k)}/snapshot") for k in ks}
    return found, weights | {None: stored_weights(folder, "sgd")}


def plain_loop(network, examples, batch_size, accumulate=1):
    network = copy.deepcopy(network)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    for number in range(len(examples) // batch_size):
        inputs, labels = examples.batch(torch.arange(batch_size) + number * batch_size)
        (functional.cross_entropy(network(inputs), labels) / accumulate).backward()
        if (number + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return network.state_dict()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_w_k_equals_a_separate_run_on_s_k_alone(digits, tmp_path, accumulate):
    data = SplitDataModule(str(digits), batch_size=50)
    network = SmallCNN(data.input_shape, 10, [[4]], dropout=0)
    ks = [0, 0.05, 0.25, 0.33, 0.99]
    _, weights = run_sgd(network, data, tmp_path, ks, accumulate_grad_batches=accumulate)
    for k in ks:
        assert same_tensors(weights[k], plain_loop(network, data.prior_set(k), 50, accumulate))


def test_the_run_is_the_same_whatever_k_is(digits, tmp_path):
    data = SplitDataModule(str(digits), batch_size=64)
    network = FullyConnected(data.input_shape, 10, [16], dropout=0.2)
    first = run_sgd(network, data, tmp_path / "first", [0.5])[1]
    second = run_sgd(network, data, tmp_path / "second", [0.1, 0.33, 0.9])[1]
    assert same_tensors(first[None], second[None])


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_many_steps_in_one_of_lightnings_change_no_bit(digits, tmp_path, optimizer):
    """Lightning takes each step itself if each is to be logged."""
    data, ks = SplitDataModule(str(digits), batch_size=7), [0, 0.3, 0.35, 0.999]
    network = FullyConnected(data.input_shape, 10, [8], dropout=0.2)
    sgd = {"optimizer": optimizer, "learning_rate": 0.01, "schedule": "one-cycle"}
    many, one = (
        run_sgd(network, data, tmp_path / str(n), ks, sgd, log_every_n_steps=n)[1] for n in (25, 1)
    )
    assert all(same_tensors(many[k], one[k]) for k in many)


@pytest.mark.parametrize("trainer", [{}, {"accumulate_grad_batches": 2}])
def test_both_routes_to_w_k_agree(digits, tmp_path, trainer):
    """A hook is the user's code. A mirrored prior shows that the random states agree too."""
    data, ks = SplitDataModule(str(digits), batch_size=7), [0.005, 0.3, 0.999]
    ours = FullyConnected(data.input_shape, 10, [8], dropout=0.2)
    theirs = copy.deepcopy(ours)
    theirs.register_forward_hook(lambda *_: None)
    sections = {
        "sgd": {"optimizer": "adamw", "learning_rate": 0.01, "schedule": "one-cycle"},
        "prior": {"kind": "continued", "order": "mirrored", "epochs": 1},
        "posterior": {"steps": 0},
    }
    for name, network in (("ours", ours), ("theirs", theirs)):
        stored_run(network, data, tmp_path / name, ks=ks, trainer=trainer, **sections)
    assert (tmp_path / "theirs/tensorboard/SGD_to_k=0.3").exists()
    assert not (tmp_path / "ours/tensorboard/SGD_to_k=0.3").exists()
    for file in (f"k{k}/{which}" for k in ks for which in ("snapshot", "prior")):
        assert same_tensors(*(stored_weights(tmp_path / name, file) for name in ("ours", "theirs")))


def test_a_shuffled_first_epoch_is_caught(digits, tmp_path):
    class Shuffles(SplitDataModule):
        def train_dataloader(self):
            return orders.Loader(self.examples, orders.shuffled(self.m, 0), 50, self.feeding)

    data = Shuffles(str(digits))
    with pytest.raises(PBPriorError, match="not the next run of S"):
        run_sgd(FullyConnected(data.input_shape, 10, [4]), data, tmp_path, [0.5])


def test_a_run_that_ends_before_a_snapshot_is_caught(digits):
    data = SplitDataModule(str(digits))
    snapshots = SnapshotCallback([0.5], pretrained=True)
    options = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = Trainer(max_steps=2, callbacks=[snapshots], **options)
    with pytest.raises(PBPriorError, match="Let the first epoch finish"):
        trainer.fit(SGDModule(FullyConnected(data.input_shape, 10, [4])), data)


def test_sgd_stops_after_the_first_epoch_that_reaches_the_target(digits, tmp_path):
    data = SplitDataModule(str(digits), batch_size=20)
    network, sgd = FullyConnected(data.input_shape, 10, [32]), {"target_error": 0.1}
    found, weights = run_sgd(network, data, tmp_path / "long", [0.5], sgd, max_epochs=50)
    with pytest.raises(PBPriorError, match=r"never reached sgd\.target_error = 0\.1"):
        run_sgd(network, data, tmp_path / "short", [0.5], sgd, max_epochs=found.sgd["epochs"] - 1)
    network.load_state_dict(weights[None])
    inputs, labels = data.examples.batch(torch.arange(data.m))
    errors = (network(inputs).argmax(1) != labels).sum().item()
    assert found.sgd["training_error"] == errors / data.m <= 0.1


def test_one_cycle_rises_to_its_peak_and_falls_to_zero():
    rates = [one_cycle(step, 200) for step in range(201)]
    assert rates[:30] == sorted(rates[:30])
    assert rates[30:] == sorted(rates[30:], reverse=True)
    assert (rates[0], max(rates), rates[-1]) == (pytest.approx(1 / 30), 1, 0)
