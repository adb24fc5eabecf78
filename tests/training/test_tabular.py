import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pbprior.networks import Tabular
from pbprior.settings import SGDSettings
from pbprior.training.recipe import Recipe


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


def test_the_recipe_learns_a_step_and_drops_the_useless_columns():
    network, recipe = Tabular((6,), 2, [16]), Recipe(SGDSettings())
    optimizer = torch.optim.AdamW(network.parameters(), 0.02)
    for _ in range(150):
        inputs = torch.randn(64, 6)
        optimizer.zero_grad()
        recipe.loss(network, inputs, (inputs[:, 0].abs() > 0.7).long()).backward()
        optimizer.step()
    inputs = torch.randn(2000, 6)
    assert (network.eval()(inputs).argmax(1) == (inputs[:, 0].abs() > 0.7)).float().mean() > 0.95
    scales = network._scales().abs().flatten()
    assert scales[0] > 5 * scales[1:].max()


@pytest.mark.slow
def test_one_of_twenty_columns_of_categories_is_learned():
    def batch(rows):
        codes = torch.randint(200, (rows, 20))
        return torch.nn.functional.one_hot(codes, 200).flatten(1).float(), codes[:, 0] % 2

    network, recipe = Tabular((4000,), 2), Recipe(SGDSettings())
    optimizer = torch.optim.AdamW(network.parameters(), 0.015)
    for _ in range(150):
        optimizer.zero_grad()
        recipe.loss(network, *batch(128)).backward()
        optimizer.step()
    inputs, labels = batch(1000)
    assert (network.eval()(inputs).argmax(1) == labels).float().mean() > 0.95
