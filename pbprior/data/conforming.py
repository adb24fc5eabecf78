"""Data in the form that a network takes: its keys, floats for whole numbers, and its classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pbprior.base.errors import require
from pbprior.base.tensors import Inputs, spec_of
from pbprior.data.examples import Examples, Source


def conformed(source: Source, spec: dict[str, Any], classes: Sequence[str]) -> Source:
    """`classes` may omit a class that no example has, such as 0 when the labels start at 1."""
    first = source.train.inputs(torch.tensor([0]))
    if tuple(classes) == source.classes and spec_of(conform(first, spec)) == spec_of(first):
        return source
    if source.train.labels.is_floating_point():  # Numbers or flags need no renumbering.
        test = source.test and Conformed(source.test, spec)
        return replace(source, train=Conformed(source.train, spec), test=test)
    numbers = torch.tensor([classes.index(c) if c in classes else -1 for c in source.classes])
    train = Conformed(source.train, spec, numbers)
    test = source.test and Conformed(source.test, spec, numbers)
    require(
        all(int(part.labels.min()) >= 0 for part in (train, test) if part),
        f"The data has other classes than the network's {', '.join(classes[:10])}. Use two parts "
        "of one data set, or the files that were certified.",
    )
    given = source.form.labels
    form = replace(source.form, labels=None if given is None else given[numbers >= 0])
    return replace(source, train=train, test=test, classes=tuple(classes), form=form)


def with_class_names(source: Source, names: list[str] | None) -> Source:
    """Names the classes, if the labels are the numbers from 0 and there is a name for each."""
    if not names or source.classes != tuple(map(str, range(len(names)))):
        return source
    return replace(
        source, classes=tuple(names), preprocessing=source.preprocessing | {"class_names": names}
    )


def conform(inputs: Inputs, spec: dict[str, Any]) -> Inputs:
    """Gives the inputs the keys and types of `spec`. Any other mismatch is left as it is."""
    if isinstance(inputs, dict) and "dict" in spec:
        return {
            key: conform(inputs[key], part) for key, part in spec["dict"].items() if key in inputs
        }
    if isinstance(inputs, tuple) and len(inputs) == len(spec.get("tuple", ())):
        return tuple(map(conform, inputs, spec["tuple"]))
    return (
        inputs.float() if isinstance(inputs, Tensor) and spec.get("dtype") == "float32" else inputs
    )


class Conformed(Examples):
    def __init__(
        self, examples: Examples, spec: dict[str, Any], numbers: Tensor | None = None
    ) -> None:
        self._examples, self._spec, self.lengths = examples, spec, examples.lengths
        self.labels = examples.labels if numbers is None else numbers[examples.labels]

    def inputs(self, positions: Tensor) -> Inputs:
        return conform(self._examples.inputs(positions), self._spec)

    def identity(self, positions: Tensor) -> Inputs:
        identity = self._examples.identity(positions)
        return conform(identity, self._spec) if self.lengths is None else identity

    def raw(self, positions: Tensor) -> Inputs:
        return conform(self._examples.raw(positions), self._spec)
