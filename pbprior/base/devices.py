"""What depends on the device: the precision of a count, the size of a batch, and placement."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from pbprior.base.tensors import Inputs, count, tensors

T = TypeVar("T")


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No gradients, no autocast and no TF32, whatever training used.

    torch has an old and a new interface to TF32, and raises if they disagree when the old one is
    read. A network may use either, so both are set and both are restored.
    """
    backends: Any = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    switches += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]

    def set_all(matmul: str, cudnn: bool, precisions: list[str]) -> None:
        torch.set_float32_matmul_precision(matmul)
        backends.cudnn.allow_tf32 = cudnn
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    previous = (
        _old_switch(torch.get_float32_matmul_precision, default="highest"),
        _old_switch(lambda: backends.cudnn.allow_tf32, default=True),
        [switch.fp32_precision for switch in switches],
    )
    try:
        set_all("highest", False, ["ieee"] * len(switches))
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        set_all(*previous)


def _old_switch(read: Callable[[], T], default: T) -> T:
    try:
        return read()
    except RuntimeError:  # The caller uses the new interface, and has left this one alone.
        return default


SMALLEST_BATCH, _LARGEST_BATCH = 500, 2**16
# Beyond about this, a CPU's caches overflow and a larger batch is no faster.
_CPU_BYTES = 2**25


def working_bytes(device: torch.device) -> int:
    """A 64th of a GPU, which leaves room for the noise, for vmap's copies and for other jobs."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory // 64
    return _CPU_BYTES


@torch.no_grad()
def batch_size_for(forward: Callable[[Inputs], Any], probe: Inputs, room: int) -> int:
    """As many examples as fit in `room` bytes, if no result of the forward pass were freed."""
    with _Results() as results:
        forward(probe)
    needed = results.bytes + sum(tensor.nbytes for tensor in tensors(probe))
    return min(max(room * count(probe) // needed, SMALLEST_BATCH), _LARGEST_BATCH)


class _Results(TorchFunctionMode):
    bytes = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.bytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors(result))
        return result


PLACED = "_pbprior_placed"
"""The attribute that marks a network which needs `Placing`."""


class Placing(TorchFunctionMode):
    """Sends to `device` whatever is sent to a GPU, and a packed sequence's lengths to the CPU."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.was_needed = device, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "cuda":
            return args[0].to(self._instead_of("cuda"))
        if name == "_pack_padded_sequence":
            self.was_needed, args = True, (args[0], args[1].cpu(), *args[2:])
        elif name == "to" and len(args) > 1 and isinstance(args[1], str | torch.device):
            args = args[0], self._instead_of(args[1]), *args[2:]
        if isinstance(kwargs.get("device"), str | torch.device):
            kwargs["device"] = self._instead_of(kwargs["device"])
        return func(*args, **kwargs)

    def _instead_of(self, wanted: str | torch.device) -> str | torch.device:
        is_gpu = str(wanted).startswith(("cuda", "mps"))
        self.was_needed |= is_gpu
        return self.device if is_gpu else wanted
