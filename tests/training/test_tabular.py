import lightning
import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from pbprior import SGDModule
from pbprior.networks import Tabular


def trained(network, batches, learning_rate):
    sgd = {"optimizer": "adamw", "learning_rate": learning_rate, "weight_decay": 0.01}
    module = SGDModule(network, config={"sgd": sgd | {"schedule": "constant"}})
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    trainer.fit(module, DataLoader(batches, batch_size=None))
    return network.eval()


@pytest.mark.parametrize("columns", [5, 1001])
def test_the_output_is_the_mean_of_members_that_differ(columns):
    network, inputs = Tabular((columns,), 3, [8]).eval(), torch.randn(7, columns)
    each = network.member_outputs(inputs, regression=False)
    torch.testing.assert_close(network(inputs), each.mean(1))
    assert each.std(1).min() > 1e-3


def test_a_wide_table_needs_little_more_than_one_dense_layer():
    with FlopCounterMode(display=False) as counter:
        Tabular((4000,), 2)(torch.zeros(1, 4000))
    assert counter.get_total_flops() < 1.5 * (2 * 4000 * 128)


def test_only_a_classifier_gets_dropout_unless_it_is_given():
    def varies(regression, **given):
        network, inputs = Tabular((5,), 2, **given), torch.randn(7, 5)
        return not torch.equal(*(network.member_outputs(inputs, regression) for _ in "ab"))

    assert [varies(False), varies(True), varies(True, dropout=0.5)] == [True, False, True]


@pytest.mark.filterwarnings("ignore")
def test_the_recipe_learns_a_step_and_drops_the_useless_columns():
    def batch(rows):
        inputs = torch.randn(rows, 6)
        return inputs, (inputs[:, 0].abs() > 0.7).long()

    network = trained(Tabular((6,), 2, [16]), [batch(64) for _ in range(150)], 0.02)
    inputs, labels = batch(2000)
    assert (network(inputs).argmax(1) == labels).float().mean() > 0.95
    scales = network._scales().abs().flatten()
    assert scales[0] > 5 * scales[1:].max()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_one_of_twenty_columns_of_categories_is_learned():
    def batch(rows):
        codes = torch.randint(200, (rows, 20))
        return torch.nn.functional.one_hot(codes, 200).flatten(1).float(), codes[:, 0] % 2

    network = trained(Tabular((4000,), 2), [batch(128) for _ in range(150)], 0.015)
    inputs, labels = batch(1000)
    assert (network(inputs).argmax(1) == labels).float().mean() > 0.95
