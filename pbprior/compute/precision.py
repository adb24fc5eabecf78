"""Whatever is certified is computed in plain float32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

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
