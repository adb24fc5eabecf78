"""Random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from pbprior.base.seeds import derive


def generator(seed: int, *labels: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive(seed, *labels))


@contextmanager
def seeded(seed: int, cpu_only: bool = False) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and restore them afterwards."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=() if cpu_only else gpus):
        python, numpy = random.getstate(), np.random.get_state()
        (torch.default_generator if cpu_only else torch).manual_seed(seed)
        seed_others(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def seed_others(seed: int) -> None:
    """Seeds Python's and NumPy's generators, from which a user's augmentation may draw."""
    random.seed(seed)
    np.random.seed(derive(seed, "NumPy") % 2**32)


def random_state(device: torch.device) -> torch.Tensor:
    """The state of this device's global generator."""
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    """Another kind of device cannot continue this stream, and keeps its own seeded one."""
    if len(state) != len(random_state(device)):
        return
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
