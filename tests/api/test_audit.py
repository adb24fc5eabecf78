import random

import lightning
import pytest
import torch
from torch import nn

import pbprior
from pbprior import PBPriorError, SplitDataModule
from pbprior.leak_audit import with_other_bound_set
from tests.api.conftest import QUICK
from tests.api.test_own_loop import Mine

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def arrays():
    inputs = torch.randn(120, 4)
    return inputs, (inputs[:, 0] > 0).long()


def own_loop(prepare):
    def train(model, data, callback):
        prepare(model, data)
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=[callback], **quiet)
        trainer.fit(model, data)

    return train


def test_a_users_model_passes(arrays):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    found = pbprior.audit(model, arrays, [0, 0.5], config=QUICK, progress=False)
    assert found.startswith("No leak found. At k = 0, 0.5,")
    assert "No leak" in pbprior.audit(Mine(), arrays, train=own_loop(lambda *_: None))


@pytest.mark.parametrize("k", [0, 0.5])
@pytest.mark.parametrize("statistic", ["inputs", "labels"])
def test_a_loop_that_looks_at_all_the_data_is_caught(arrays, statistic, k):
    def peek(model, data):
        batch = data.examples.batch(torch.arange(len(data.examples)))
        model.total += (getattr(batch, statistic).T * batch.positions).float().mean()

    with pytest.raises(PBPriorError, match=rf"leaks into the prior at k = {k}.*first total"):
        pbprior.audit(Mine(), arrays, [k], train=own_loop(peek))


def test_training_that_does_not_repeat_is_not_called_a_leak(arrays):
    unseeded = random.Random()

    def jitter(model, _):
        model.total += unseeded.random()

    with pytest.raises(PBPriorError, match="cannot decide"):
        pbprior.audit(Mine(), arrays, train=own_loop(jitter))


def test_exactly_the_bound_set_is_replaced(arrays):
    data = SplitDataModule.from_dataset(arrays)
    real, other = (
        d.examples.inputs(torch.arange(120)) for d in (data, with_other_bound_set(data, 36))
    )
    assert (real != other).all(1).tolist() == [False] * 36 + [True] * 84


@pytest.mark.parametrize("split_seed", range(4))
def test_a_maximum_kept_outside_the_state_dict_is_caught(arrays, split_seed):
    class Scaled(Mine):
        def forward(self, x):
            return self.layers(x if self.training else x / self.largest)

    def peek(model, data):
        model.largest = data.examples.inputs(torch.arange(120)).max().item()

    config = {"data": {"split_seed": split_seed}}
    with pytest.raises(PBPriorError, match="first the outputs"):
        pbprior.audit(Scaled(), arrays, [0.5], config=config, train=own_loop(peek))
