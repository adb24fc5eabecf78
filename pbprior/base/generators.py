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
    gpus = [] if cpu_only else _gpus_in_use()
    states = {device: random_state(device) for device in (torch.device("cpu"), *gpus)}
    python, numpy = random.getstate(), np.random.get_state()
    (torch.default_generator.manual_seed if cpu_only else seed_torch)(seed)
    seed_others(seed)
    try:
        yield
    finally:
        for device, state in states.items():
            set_random_state(device, state)
        random.setstate(python)
        np.random.set_state(numpy)


def seed_torch(seed: int) -> None:
    """`torch.manual_seed` would also replace the user's seed of a GPU that has not started yet."""
    (torch if _gpus_in_use() else torch.default_generator).manual_seed(seed)


def _gpus_in_use() -> list[torch.device]:
    if torch.cuda.is_initialized():
        return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return [torch.device("mps")] if torch.backends.mps.is_available() else []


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
