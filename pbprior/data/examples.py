"""Labelled examples that are read a batch at a time, and the `Source` that a reader returns."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbprior.base.errors import require
from pbprior.base.seeds import derive
from pbprior.base.tensors import Inputs, each, spec_of, take, tensors
from pbprior.bounds.fields import Subgroups
from pbprior.bounds.risks import ERROR_RISK, Risk
from pbprior.data.groups import Layout

LABEL_KEYS = ("label", "labels", "target", "y")
_SHARE_OF_FREE_MEMORY = 0.25
_RANDOM_LABELS = (
    "the labels are not the data's. As a control, each was replaced by a class that was drawn "
    "uniformly, so the guarantee is about such labels."
)


@dataclass(eq=False)
class Batch:
    """Unpacks as `inputs, labels = batch`. It can be indexed by 0 and 1, or by an item's keys.

    Attributes:
        positions: Which examples this step trains on. Each of several ranks holds a part of them.
        weight: Makes the ranks' mean losses average to the mean over the whole step.
    """

    inputs: Inputs
    labels: Tensor
    positions: Tensor
    weight: float = 1.0

    def __iter__(self) -> Iterator[Any]:
        return iter((self.inputs, self.labels))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, key: int | slice | str) -> Any:
        if not isinstance(key, str):
            return (self.inputs, self.labels)[key]
        named = self.inputs if isinstance(self.inputs, dict) else {}
        return (dict.fromkeys(LABEL_KEYS, self.labels) | named)[key]

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        inputs = each(lambda tensor: tensor.to(device, non_blocking=non_blocking), self.inputs)
        stays = self.labels.dtype == torch.float64 and device.type == "mps"  # MPS has no float64.
        labels = self.labels if stays else self.labels.to(device, non_blocking=non_blocking)
        return Batch(inputs, labels, self.positions, self.weight)


def label_key(item: Mapping[str, Any]) -> str | None:
    return next((key for key in LABEL_KEYS if key in item), None)


def unpacked(batch: Any) -> tuple[Inputs, Any]:
    """The inputs and the labels of our batch or a DataLoader's. Without labels, those are None."""
    if isinstance(batch, Mapping):
        key = label_key(batch)
        return {name: part for name, part in batch.items() if name != key}, batch.get(key)
    if isinstance(batch, Tensor):
        return batch, None
    if len(batch) == 1:
        return batch[0], None
    return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]


@dataclass(frozen=True)
class Form:
    """How the user's own DataLoader would lay out a batch.

    Attributes:
        key: The label's key, if the items are dicts.
        spread: The items are longer tuples, which end in the label.
        labels: Each class's label as it was given, if that is a number or a one-hot row.
        drop_last: Training leaves out a short last batch.
        column: The labels are numbers, and were given in the shape (examples, 1).
    """

    key: str | None = None
    spread: bool = False
    labels: Tensor | None = None
    drop_last: bool = False
    column: bool = False

    def given(self, numbers: Tensor) -> Tensor:
        if numbers.dtype == torch.float64:  # Losses are counted exactly, and training takes floats.
            return numbers.float()[:, None] if self.column else numbers.float()
        return numbers if self.labels is None else self.labels.to(numbers.device)[numbers]

    def batch(self, inputs: Inputs, labels: Tensor) -> Any:
        if self.key:
            return {**inputs, self.key: labels}
        return [*inputs, labels] if self.spread else [inputs, labels]


class Examples(ABC):
    labels: Tensor
    """Class numbers, or numbers in float64, or rows of flags in float32."""
    lengths: Tensor | None = None
    """The size of each example, if a `collate_fn` pads each batch to its own shape."""
    augmented: "Examples | None" = None
    """The inputs under their Dataset's random transforms. Only SGD reads them."""

    @abstractmethod
    def inputs(self, positions: Tensor) -> Inputs:
        """The inputs at these positions, as the network takes them."""

    def identity(self, positions: Tensor) -> Inputs:
        """What is hashed: the inputs, or a form of them that is the same on every machine."""
        return self.inputs(positions)

    def raw(self, positions: Tensor) -> Inputs:
        """The inputs, or a table's cells before they are encoded."""
        return self.inputs(positions)

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, positions: Tensor) -> Batch:
        return Batch(self.inputs(positions), self.labels[positions], positions)

    def in_order(self, batch_size: int = 500, part: slice = slice(None)) -> Iterator[Batch]:
        """Every example of `part` exactly once."""
        positions = torch.arange(len(self), device=self.labels.device)[part]
        return map(self.batch, positions.split(batch_size) if len(positions) else ())

    def sha256(self) -> str:
        """The hash of the inputs and the labels, in this order of examples."""
        digest = hashlib.sha256()
        for positions in torch.arange(len(self)).split(500):
            for tensor in (*tensors(self.identity(positions)), self.labels[positions]):
                digest.update(tensor.numpy().tobytes())
        return digest.hexdigest()


def raw_cells(column: Tensor) -> np.ndarray:
    """The numbers or the texts in one column of a table's `raw`."""
    if column.is_floating_point():
        return column.numpy()
    return column.numpy().view(f"U{column.size(1)}")[:, 0].astype(object)


class Tensors(Examples):
    def __init__(self, values: Inputs, labels: Tensor, identities: Tensor | None = None) -> None:
        self.values, self.labels, self.identities = values, labels, identities

    def inputs(self, positions: Tensor) -> Inputs:
        return take(self.values, positions)

    def identity(self, positions: Tensor) -> Inputs:
        return take(self.values if self.identities is None else self.identities, positions)


class Images(Examples):
    """Bytes in memory, channels first.

    They are scaled by a constant, because a mean fitted to the data would leak the bound set.
    """

    def __init__(self, pixels: Tensor, labels: Tensor) -> None:
        self.pixels, self.labels = pixels, labels

    def inputs(self, positions: Tensor) -> Inputs:
        return self.pixels.index_select(0, positions).float().div_(255)


class Subset(Examples):
    def __init__(self, examples: Examples, positions: Tensor) -> None:
        self._examples, self._positions = examples, positions
        self.labels = examples.labels[positions]
        self.lengths = None if examples.lengths is None else examples.lengths[positions]
        self.augmented = examples.augmented and Subset(examples.augmented, positions)

    def inputs(self, positions: Tensor) -> Inputs:
        return self._examples.inputs(self._positions[positions])

    def identity(self, positions: Tensor) -> Inputs:
        return self._examples.identity(self._positions[positions])

    def raw(self, positions: Tensor) -> Inputs:
        return self._examples.raw(self._positions[positions])


@dataclass(frozen=True)
class Source:
    """A data set as it was read, before the shuffle.

    Attributes:
        preprocessing: How a file becomes inputs, as JSON values. See docs/runs.md.
        set_aside: Examples at the start of the shuffle that the preprocessing was fitted to.
        assumptions: What the guarantee takes on trust about this data.
        warnings: What looked wrong while it was read.
        built_in: It is one of the data sets on which the presets were tuned.
        groups: Each training row's group, numbered from 0, if rows come in groups.
        label: The name of a table's label column.
        subgroups: Each training row's, if claims are made by a column.
        layout: What a table's columns say about its rows.
        risk: What is certified, once it has been fitted to this data and a network.
        validation: The user's own validation set, prepared as `train` is.
    """

    name: str
    train: Examples
    test: Examples | None
    classes: tuple[str, ...]
    preprocessing: dict[str, Any] = field(
        default_factory=lambda: {"kind": "arrays", "pixels": True}
    )
    set_aside: int = 0
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    built_in: bool = False
    groups: np.ndarray | None = None
    label: str | None = None
    form: Form = field(default_factory=Form)
    subgroups: Subgroups | None = None
    layout: Layout = field(default_factory=Layout)
    risk: Risk = ERROR_RISK
    validation: Examples | None = None


def conformed(source: Source, spec: dict[str, Any], classes: Sequence[str]) -> Source:
    """The source with the keys, types and classes that a network takes.

    `classes` may omit a class that no example has, such as 0 when the labels start at 1.
    """
    first = source.train.inputs(torch.tensor([0]))
    if tuple(classes) == source.classes and spec_of(conform(first, spec)) == spec_of(first):
        return source
    if source.train.labels.is_floating_point():  # Numbers or flags need no renumbering.
        test = source.test and Conformed(source.test, spec)
        held = source.validation and Conformed(source.validation, spec)
        return replace(source, train=Conformed(source.train, spec), test=test, validation=held)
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
    held = source.validation and Conformed(source.validation, spec, numbers)
    held = held if held and int(held.labels.min()) >= 0 else None
    return replace(
        source, train=train, test=test, validation=held, classes=tuple(classes), form=form
    )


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
    """Examples with the keys and types of `spec`. `numbers` has each class's new number."""

    def __init__(
        self, examples: Examples, spec: dict[str, Any], numbers: Tensor | None = None
    ) -> None:
        self._examples, self._spec, self.lengths = examples, spec, examples.lengths
        self.labels = examples.labels if numbers is None else numbers[examples.labels]
        self.augmented = examples.augmented and Conformed(examples.augmented, spec)

    def inputs(self, positions: Tensor) -> Inputs:
        return conform(self._examples.inputs(positions), self._spec)

    def identity(self, positions: Tensor) -> Inputs:
        identity = self._examples.identity(positions)
        return conform(identity, self._spec) if self.lengths is None else identity

    def raw(self, positions: Tensor) -> Inputs:
        return conform(self._examples.raw(positions), self._spec)


def resident(examples: Examples, device: torch.device) -> Examples:
    """A copy on `device` if it is a GPU with room, so that a step copies nothing to it."""
    if device.type != "cuda" or examples.labels.is_cuda or len(examples) == 0:
        return examples
    if examples.lengths is not None or examples.augmented:
        return examples
    each_takes = sum(tensor.nbytes for tensor in tensors(examples.inputs(torch.tensor([0]))))
    if each_takes * len(examples) > _SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]:
        return examples
    return copied_to(examples, device)


def copied_to(examples: Examples, device: torch.device) -> Tensors:
    def room_for(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty((len(examples), *tensor.shape[1:]), device=device)

    values = each(room_for, examples.inputs(torch.tensor([0])))
    for batch in examples.in_order():
        for target, part in zip(tensors(values), tensors(batch.inputs), strict=True):
            target[batch.positions] = part.to(device)
    return Tensors(values, examples.labels.to(device))


def with_random_labels(source: Source, seed: int) -> Source:
    """The control of Dziugaite and Roy (2017): labels that no classifier can predict."""
    require(
        not source.train.labels.is_floating_point(),
        "data.random_labels is for labels that are classes. Leave it out.",
    )
    generator = torch.Generator().manual_seed(derive(seed, "random labels"))
    parts = {}
    for name, examples in (("train", source.train), ("test", source.test)):
        if examples is not None:  # A view, so that the caller's own examples keep their labels.
            parts[name] = part = Subset(examples, torch.arange(len(examples)))
            part.labels = torch.randint(len(source.classes), (len(part),), generator=generator)
    return replace(
        source,
        name=f"{source.name} with random labels",
        train=parts["train"],
        test=parts.get("test"),
        validation=None,
        assumptions=(*source.assumptions, _RANDOM_LABELS),
    )
