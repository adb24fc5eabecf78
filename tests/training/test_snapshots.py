import copy

import pytest
import torch
from lightning import Trainer
from torch.nn import functional

from pbprior.base.errors import PBPriorError
from pbprior.callbacks.snapshot import copy_weights
from pbprior.data import orders
from pbprior.data.module import SplitDataModule
from pbprior.networks import FullyConnected, SmallCNN
from pbprior.settings import SGDSettings
from pbprior.training.recipe import Recipe, one_cycle
from pbprior.training.sgd_run import SGDRun
from tests.support import quiet_trainers, same_tensors


def run_sgd(network, data, ks, settings=None, **trainer):
    settings = settings or SGDSettings(target_error=None)
    run = SGDRun(network, Recipe(settings), data.examples, ks)
    quiet_trainers(**trainer).fit_sgd("SGD", run, data, seed=0)
    return run


def plain_loop(network, examples, batch_size, accumulate=1):
    network = copy.deepcopy(network)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    for number in range(len(examples) // batch_size):
        inputs, labels = examples.batch(torch.arange(batch_size) + number * batch_size)
        (functional.cross_entropy(network(inputs), labels) / accumulate).backward()
        if (number + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return copy_weights(network)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_w_k_equals_a_separate_run_on_s_k_alone(digits, accumulate):
    data = SplitDataModule(str(digits), batch_size=50)
    network = SmallCNN(data.input_shape, 10, [[4]], dropout=0)
    ks = [0, 0.05, 0.25, 0.33, 0.99]
    module = run_sgd(network, data, ks, accumulate_grad_batches=accumulate)
    snapshots = module.snapshot_callback.snapshots
    assert [snapshots[k].seen for k in ks] == [0, 0, 150, 150, 550]
    for k in ks:
        alone = plain_loop(network, data.prior_set(k), 50, accumulate)
        assert same_tensors(snapshots[k].weights, alone)


def test_the_run_is_the_same_whatever_k_is(digits):
    data = SplitDataModule(str(digits), batch_size=64)
    network = FullyConnected(data.input_shape, 10, [16], dropout=0.2)
    first, second = (run_sgd(network, data, ks).network for ks in ([0.5], [0.1, 0.33, 0.9]))
    assert same_tensors(first.state_dict(), second.state_dict())


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_many_steps_in_one_of_lightnings_change_no_bit(digits, optimizer):
    data, ks = SplitDataModule(str(digits), batch_size=7), [0, 0.3, 0.35, 0.999]
    network = FullyConnected(data.input_shape, 10, [8], dropout=0.2)
    settings = SGDSettings(optimizer, 0.01, schedule="one-cycle", target_error=None)
    many, one = (run_sgd(network, data, ks, settings, log_every_n_steps=n) for n in (25, 1))
    assert (many.module.automatic_optimization, one.module.automatic_optimization) == (False, True)
    assert same_tensors(many.network.state_dict(), one.network.state_dict())
    for k in ks:
        first, second = (run.snapshot_callback.snapshots[k] for run in (many, one))
        assert first.seen == second.seen
        assert same_tensors(first.weights, second.weights)
        assert torch.equal(first.random_state, second.random_state)


def test_a_shuffled_first_epoch_is_caught(digits):
    class Shuffles(SplitDataModule):
        def train_dataloader(self):
            return orders.Loader(self.examples, orders.shuffled(self.m, 0), 50, self.feeding)

    data = Shuffles(str(digits))
    with pytest.raises(PBPriorError, match="not the next run of S"):
        run_sgd(FullyConnected(data.input_shape, 10, [4]), data, [0.5])


def test_a_run_that_ends_before_a_snapshot_is_caught(digits):
    data = SplitDataModule(str(digits))
    run = SGDRun(
        FullyConnected(data.input_shape, 10, [4]), Recipe(SGDSettings()), data.examples, [0.5]
    )
    run.make_module(fast=False)
    trainer = Trainer(
        max_steps=2,
        callbacks=run.callbacks,
        logger=False,
        enable_checkpointing=False,
        accelerator="cpu",
    )
    with pytest.raises(PBPriorError, match="Let the first epoch finish"):
        trainer.fit(run.module, data)


def test_sgd_stops_after_the_first_epoch_that_reaches_the_target(digits):
    data = SplitDataModule(str(digits), batch_size=20)
    network = FullyConnected(data.input_shape, 10, [32])
    settings = SGDSettings(target_error=0.1)
    module = run_sgd(network, data, [0.5], settings, max_epochs=50)
    inputs, labels = data.examples.batch(torch.arange(data.m))
    errors = (module.network(inputs).argmax(1) != labels).sum().item()
    assert module.training_error == errors / data.m <= 0.1
    shorter = run_sgd(network, data, [0.5], settings, max_epochs=module.epochs - 1)
    with pytest.raises(PBPriorError, match=r"never reached sgd\.target_error = 0\.1"):
        shorter.require_target_reached("SGD", "sgd", "trainer.max_epochs")


def test_one_cycle_rises_to_its_peak_and_falls_to_zero():
    rates = [one_cycle(step, 200) for step in range(201)]
    assert rates[:30] == sorted(rates[:30])
    assert rates[30:] == sorted(rates[30:], reverse=True)
    assert (rates[0], max(rates), rates[-1]) == (pytest.approx(1 / 30), 1, 0)
