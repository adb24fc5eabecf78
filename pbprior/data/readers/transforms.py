"""A training set with random transforms is counted with those of its test or validation set."""

import gc
import pickle
import random
import re
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from pbprior.base.errors import require
from pbprior.base.generators import seeded
from pbprior.base.tensors import spec_of
from pbprior.data.readers.datasets import Collate, Items, are_equal

_NAMES = re.compile(r"(?!.*(target|label)).*(transform|aug|tfm)")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_LONG = 1000  # The items of a longer container are not looked at.
_ASSUMED = (
    "new inputs are prepared as your training set prepares them with the transforms of your {} "
    "set. Its own transforms, which only training applied, use no example but the one that they "
    "are given."
)


class Views(NamedTuple):
    """The data that is counted, and the same items as training gets them, if those differ."""

    counted: Any
    augmented: Items | None = None
    assumptions: tuple[str, ...] = ()


def views_of(train: Any, others: dict[str, Any], collate: Collate | None) -> Views:
    """The first of the `others` that takes all chance out of `train` gives the transforms.

    If none does, `train` stays as it is, and reading it refuses it.
    """
    items = Items.of(train, collate)
    if not others or not _is_random(items):
        return Views(train)
    for name, other in others.items():
        plain = _prepared_like(items, other, collate)
        if plain is None or _is_random(plain):
            continue
        _require_no_mixing(items)
        require(
            np.array_equal(items.first()[1], plain.first()[1]),
            "The training Dataset's transforms change its labels. Do that in training_step.",
        )
        drops = getattr(train, "drop_last", False)
        counted = DataLoader(plain.dataset, collate_fn=items.collate, drop_last=drops)
        return Views(counted, items, (_ASSUMED.format(name),))
    return Views(train)


def _require_no_mixing(items: Items) -> None:
    """Mixing two items, as a mosaic does, would bring the bound set into training."""
    transforms: list[Any] = []
    _with_transforms(items.dataset, items.dataset, transforms.append)
    datasets = [x for x in _held_by(items.dataset, skip=transforms) if isinstance(x, Dataset)]
    # A smaller size could be that of anything.
    sizes = {len(d) for d in datasets if isinstance(d, Sized) and len(d) >= 50}
    require(
        not any(isinstance(x, Dataset) or _length(x) in sizes for x in _held_by(*transforms)),
        "A transform of the training Dataset can reach its other examples, so an item may hold "
        "parts of them. Make it a function of one item, and mix a batch in training_step.",
    )
    own = [x for d in datasets for x in vars(d).values() if isinstance(x, _GENERATORS)]
    before = pickle.dumps(own)
    pinned = Items(_with_transforms(items.dataset, items.dataset, _pinned), items.collate)
    require(
        not _draws(pinned) and pickle.dumps(own) == before,
        "The training Dataset draws random numbers outside its transforms, so an item may hold "
        "parts of others. Move that into its transform, or into training_step.",
    )


def _held_by(*roots: Any, skip: Sequence[Any] = ()) -> Iterator[Any]:
    """Every object that these reach by attributes, items, closures and the globals they name."""
    waiting, seen = list(roots), set(map(id, skip))
    while waiting:
        found = waiting.pop()
        if id(found) in seen or isinstance(found, type | ModuleType | str | int | float):
            continue
        seen.add(id(found))
        yield found
        if isinstance(found, FunctionType):
            named = map(found.__globals__.get, found.__code__.co_names)
            is_library = str(found.__module__).startswith(("torch", "numpy", "PIL"))
            waiting += [
                *(found.__closure__ or ()),
                found.__defaults__,
                *(() if is_library else named),
            ]
        elif _length(found) < _LONG:
            waiting += gc.get_referents(found)
            if callable(found) and not isinstance(found, partial):
                waiting.append(getattr(type(found), "forward", type(found).__call__))


def _length(found: Any) -> int:
    """Of an array, a table or a plain container."""
    if isinstance(found, list | tuple | dict):
        return len(found)
    shape = getattr(found, "shape", None) if hasattr(type(found), "shape") else None
    return shape[0] if isinstance(shape, tuple) and shape else 0


def are_prepared_alike(train: Any, other: Any, collate: Collate | None) -> bool:
    """Would an example that is in both sets have the same inputs in both?"""
    items = Items.of(train, collate)
    like_other = _prepared_like(items, other, collate)
    return like_other is not None and are_equal(items.first()[0], like_other.first()[0])


def _prepared_like(items: Items, other: Any, collate: Collate | None) -> Items | None:
    """`items` with the transforms of `other`. None unless they then have the form of its inputs."""
    with suppress(Exception):  # The user's own code, so anything can be raised.
        theirs = Items.of(other, collate)
        changed = Items(_with_transforms(items.dataset, theirs.dataset), items.collate)
        mine = spec_of(changed.first()[0])
        if items.collate or mine == spec_of(theirs.first()[0]):  # Padding varies with the batch.
            return changed
    return None


def _with_transforms(dataset: Any, other: Any, wrap: Callable[[Any], Any] = lambda f: f) -> Any:
    """A shallow copy. It raises a TypeError unless a transform means the same in both classes."""
    while type(other) is Subset:
        other = other.dataset
    if type(dataset) is Subset:
        return Subset(_with_transforms(dataset.dataset, other, wrap), dataset.indices)
    if type(dataset) is ConcatDataset:
        parts, theirs = dataset.datasets, getattr(other, "datasets", [other])
        theirs = theirs if len(theirs) == len(parts) else theirs[:1] * len(parts)
        return ConcatDataset(map(partial(_with_transforms, wrap=wrap), parts, theirs))
    kinds = type(dataset), type(other)
    if kinds[0] is not kinds[1] and not all(k.__module__.startswith("torchvision.") for k in kinds):
        raise TypeError(kinds)
    changes = {}
    for name, value in getattr(other, "__dict__", {}).items():
        if isinstance(value, Dataset):
            changes[name] = _with_transforms(getattr(dataset, name), value, wrap)
        elif _NAMES.match(name) and (value is None or callable(value)):
            changes[name] = None if value is None else wrap(value)
    if not changes:
        return dataset
    copy = object.__new__(type(dataset))  # copy.copy fails on a wrapper with __getattr__.
    vars(copy).update(vars(dataset) | changes)
    return copy


def _pinned(transform: Callable[..., Any]) -> Callable[..., Any]:
    """It leaves the global generators as they were."""
    return seeded(0, cpu_only=True)(transform)


def _is_random(items: Items) -> bool:
    """A change that is seldom made shows only in the generators."""
    return _draws(items) or not items.is_repeatable()


def _draws(items: Items) -> bool:
    """Does reading them advance a global generator?"""
    following = []
    for count in (0, min(len(items), 8)):
        with seeded(0, cpu_only=True):
            if count:
                items.read(torch.arange(count))
            following.append((torch.rand(()).item(), np.random.random(), random.random()))
    return following[0] != following[1]
