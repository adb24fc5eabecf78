"""A user's own LightningModule, which takes its own steps."""

from lightning import LightningModule
from torch import nn


def has_own_steps(network: nn.Module) -> bool:
    base = _lightning_base(network)
    return base is not None and all(
        getattr(type(network), name) is not getattr(base, name)
        for name in ("training_step", "configure_optimizers")
    )


def _lightning_base(network: nn.Module) -> type | None:
    """The packages lightning and pytorch_lightning each have their own class."""
    return next((c for c in type(network).__mro__[::-1] if c.__name__ == "LightningModule"), None)


def as_lightning_module(network: nn.Module) -> nn.Module:
    """Changes a pytorch_lightning module's class in place, so that lightning accepts it."""
    if not isinstance(network, LightningModule) and (base := _lightning_base(network)):
        bridge = type("Bridge", (LightningModule, base), {})
        network.__class__ = type(type(network).__name__, (type(network), bridge), {})
    return network
