"""Training steps that are replayed as CUDA graphs, where that cannot change their meaning."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from pbprior.base.tensors import Inputs, each, tensors

WARM_UP = 3
_READS_BACK = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)

Step = Callable[[Inputs], Any]


def set_rate(group: dict[str, Any], rate: float) -> None:
    """An optimiser that a graph replays keeps its rate in a tensor."""
    group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


class GraphedStep:
    """Runs `step` on a batch. The first calls of each shape and path run eagerly, and train too.

    A graph freezes every Python number and branch. So a step is captured only if its last eager
    calls ran the same operations with the same numbers, and read no value back.
    """

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step, self.device = step, device
        self._kinds: dict[Hashable, _Kind] = {}

    def __call__(self, batch: Inputs, path: Hashable = None) -> Any:
        """`path` names the branches that the step will take. A later call overwrites the result."""
        shapes = tuple(tensor.shape for tensor in tensors(batch))
        kind = self._kinds.setdefault((path, shapes), _Kind())
        if len(kind.traces) < WARM_UP:
            with _Trace() as trace:
                result = on_side_stream(lambda: self.step(batch), self.device)
            kind.traces.append(None if trace.reads_back else hash(tuple(trace.calls)))
            return result
        if kind.batch is None and kind.traces[-1] is not None and len(set(kind.traces[1:])) == 1:
            kind.batch = each(Tensor.clone, batch)
            kind.replay = capture(lambda: self.step(kind.batch), self.device)
        if kind.replay is None:
            return self.step(batch)
        for place, values in zip(tensors(kind.batch), tensors(batch), strict=True):
            place.copy_(values)
        return kind.replay()


@dataclass
class _Kind:
    traces: list[int | None] = field(default_factory=list)
    batch: Inputs = None
    replay: Callable[[], Any] | None = None


class _Trace(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.reads_back = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "profiler":
            self.calls.append(repr((func, tree_map_only(Tensor, Tensor.size, (args, kwargs)))))
        by_numbers = func is torch.ops.aten.index.Tensor and not any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        self.reads_back |= not by_numbers and any(tag in func.tags for tag in _READS_BACK)
        return func(*args, **(kwargs or {}))


def on_side_stream(work: Callable[[], Any], device: torch.device) -> Any:
    """CUDA needs the steps before a capture to run there."""
    if device.type != "cuda":
        return work()
    main, side = torch.cuda.current_stream(device), torch.cuda.Stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):
        result = work()
    main.wait_stream(side)
    return result


def capture(work: Callable[[], Any], device: torch.device) -> Callable[[], Any] | None:
    """Records `work` without running it. None if this device cannot."""
    if device.type != "cuda":
        return None
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            result = work()
    except RuntimeError as error:
        warnings.warn(f"A step cannot be captured, and runs eagerly ({error}).", stacklevel=1)
        return None

    def replay() -> Any:
        graph.replay()
        return result

    return replay
