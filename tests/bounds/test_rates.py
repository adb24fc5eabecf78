import numpy as np
import pytest
import torch

from pbprior.bounds.rates import ERROR, Rate


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_a_rate_counts_its_event_among_the_examples_that_meet_its_condition(array):
    answers, labels = array([0, 1, 1, 2, -1]), array([0, 0, 1, 1, 1])
    assert ERROR.count(answers, labels) == 3
    assert Rate("missed", ERROR.event, lambda _, y: y == 1).count(answers, labels) == 2
