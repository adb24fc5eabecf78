"""Starts or joins the processes of a run, once, before any of its Trainers."""

import atexit
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Fabric
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
)
from torch import distributed

from pbprior.base.errors import PBPriorError
from pbprior.base.ranks import SOLO, Ranks

_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "Timed out")


def launch(options: Mapping[str, Any]) -> tuple[Ranks, torch.device, ClusterEnvironment]:
    """Under torchrun or SLURM this joins the others. Otherwise it runs the command again."""
    wanted = {n: options[n] for n in ("accelerator", "devices", "num_nodes") if n in options}
    # One process, also inside a cluster job whose variables describe several.
    alone = LightningEnvironment()
    strategy: Any = Fabric(**wanted, plugins=[alone]).strategy
    if not hasattr(strategy, "parallel_devices"):
        return SOLO, strategy.root_device, alone
    try:
        fabric = Fabric(**wanted, strategy="ddp")
        fabric.launch()
    except RuntimeError as error:
        raise PBPriorError(f"The processes of this run cannot start: {error}") from error
    atexit.register(_leave)
    strategy = fabric.strategy
    if isinstance(strategy.cluster_environment, SLURMEnvironment):
        # With requeueing on, a Trainer would write a checkpoint on SIGUSR1, and ignore SIGTERM.
        strategy.cluster_environment.auto_requeue = False
    return Ranks(fabric.global_rank, fabric.world_size), fabric.device, strategy.cluster_environment


def require_usable(device: torch.device) -> None:
    """A GPU can be listed although its driver, its memory or torch's kernels fail."""
    try:
        torch.ones(1, device=device).add(1).item()
    except Exception as error:  # torch raises several unrelated kinds.
        reason = str(error).strip().partition("\n")[0]
        raise PBPriorError(
            f"The device {device} cannot compute ({reason}). Check that it is free, and that torch "
            "supports it and its driver. Or set trainer.accelerator to cpu."
        ) from error


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        lost = isinstance(error, distributed.DistError) or any(s in str(error) for s in _LOST_PEER)
        if not (lost and distributed.is_initialized()):
            raise
        raise PBPriorError(
            "Another process of this run has stopped, or cannot be reached. Look for its message, "
            "and start the job again."
        ) from error
