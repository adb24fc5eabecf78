"""Frozen features are computed once for a batch, however many passes it gets."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from pbprior.compute.inputs import tensors


def fixed_modules(module: nn.Module, random: Collection[int]) -> list[nn.Module]:
    """The largest submodules that have parameters, none of whose ids is in `random`."""
    parameters = [id(parameter) for parameter in module.parameters()]
    if not any(parameter in random for parameter in parameters):
        return [module] if parameters else []
    found = (fixed for child in module.children() for fixed in fixed_modules(child, random))
    return list(dict.fromkeys(found))


class Replay:
    """Records what `modules` return while `nothing_drawn()`, and repeats it in later passes."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = [module for module in modules if "forward" not in vars(module)]
        self._outputs: dict[tuple[int, int], Tensor] = {}

    @contextmanager
    def one_pass(self, nothing_drawn: Callable[[], bool]) -> Iterator[None]:
        """Keeping `nothing_drawn` would make a cycle, and hold each batch past its use."""
        self._calls = dict.fromkeys(map(id, self._modules), 0)
        for module in self._modules:
            vars(module)["forward"] = partial(
                self._forward, nothing_drawn, id(module), module.forward
            )
        try:
            yield
        finally:
            for module in self._modules:
                del vars(module)["forward"]

    def _forward(
        self,
        nothing_drawn: Callable[[], bool],
        module: int,
        real: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._calls[module] += 1
        key = (module, self._calls[module])
        if key in self._outputs:
            return self._outputs[key].clone()  # The next layer may work in place.
        given = tensors((args, kwargs))
        versions = [tensor._version for tensor in given]
        output = real(*args, **kwargs)
        untouched = versions == [tensor._version for tensor in given]
        if nothing_drawn() and untouched and isinstance(output, Tensor):
            self._outputs[key] = output.clone()
        return output
