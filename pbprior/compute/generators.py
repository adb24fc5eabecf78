"""torch's random generators."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pbprior.base.seeds import derive


def generator(seed: int, *labels: object) -> torch.Generator:
    return torch.Generator().manual_seed(derive(seed, *labels))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's global generators, which drive initialisation and dropout, and restore them."""
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=gpus):
        torch.manual_seed(seed)
        yield


def random_state(device: torch.device) -> torch.Tensor:
    """Of the global generator that serves this device."""
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
