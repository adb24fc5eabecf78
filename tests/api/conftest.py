import functools

import pytest
import torch

import pbprior

QUICK = {
    "prior": {"epochs": 2, "min_steps": 0},
    "posterior": {"steps": 3, "batch_size": 20},
    "monte_carlo": {"max_trials": 100},
    "trainer": {"max_epochs": 1, "accelerator": "cpu"},
}


@pytest.fixture
def unfused():
    """Declares that attention is never fused, which would change the outputs under a float mask."""
    torch.backends.mha.set_fastpath_enabled(False)
    yield
    torch.backends.mha.set_fastpath_enabled(True)


@pytest.fixture
def certify():
    return functools.partial(pbprior.certify, config=QUICK, progress=False)
