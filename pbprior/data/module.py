"""The DataModule: S in a fixed random order, cut into S_k and the bound set."""

import copy
import hashlib
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, fields, replace
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from pbprior.base.errors import PBPriorError, collecting, require
from pbprior.base.tensors import spec_of, tensors
from pbprior.bounds.fields import Subgroups
from pbprior.bounds.risks import Risk, RiskSettings
from pbprior.data import independence, orders
from pbprior.data.examples import (
    Batch,
    Examples,
    Source,
    Subset,
    conformed,
    resident,
    with_random_labels,
)
from pbprior.data.fingerprints import Fingerprints, fingerprints_of, repeated_share
from pbprior.data.groups import DECLARED_SUBGROUPS, INDEPENDENT, name_of_subgroups, require_no_doubt
from pbprior.data.readers.datasets import Collate, loaders_of
from pbprior.data.readers.in_memory import source_in_memory
from pbprior.data.readers.sources import download, load_source
from pbprior.data.reading import Reading
from pbprior.data.split import Shuffle, Units
from pbprior.settings import IN_MEMORY, DataSettings, SplitOrder

_UNSHARED = (
    "no rows were sampled, ordered or changed with NumPy's or pandas' random seed {}, which the "
    "legacy split order shares."
)


class SplitDataModule(LightningDataModule):
    """The data, and its split. The arguments are those of `DataSettings`.

    `risk` and `by` are as in `certify`. They say how the labels and the subgroups are read.
    """

    __signature__ = inspect.signature(DataSettings)

    def __init__(self, *args: Any, risk: Any = None, by: str | None = None, **options: Any) -> None:
        super().__init__()
        self.given_risk = RiskSettings.of(risk)
        terms: Any = {"labels": self.given_risk.built().labels, "by": by}
        terms["earlier"] = options.pop("earlier", False)
        self.reading = given = Reading(**asdict(DataSettings(*args, **options)), **terms)
        self.source, self.split_seed = given.source, given.split_seed
        self.batch_size = given.batch_size
        self.feeding = orders.Feeding(workers=given.workers)
        self._loaded: Source | None = None

    @classmethod
    def from_dataset(
        cls,
        dataset: Any,
        test: Any = None,
        split_seed: int = 0,
        batch_size: int | None = None,
        limit: int | None = None,
        split_order: SplitOrder | None = None,
        group: Any = None,
        *,
        collate_fn: Collate | None = None,
        by: Any = None,
        **options: Any,
    ) -> "SplitDataModule":
        """For data in memory. `options` are the constructor's, such as a DataFrame's `label`.

        By default a batch has 100 examples, or as many as a LightningDataModule gives it.
        """
        dataset, test, theirs = loaders_of(dataset, test)
        batch_size = theirs or 100 if batch_size is None else batch_size
        options |= {"split_order": split_order, "group": group if isinstance(group, str) else None}
        module = cls(
            IN_MEMORY, None, split_seed, batch_size, limit, by=name_of_subgroups(by), **options
        )
        terms = {"group": group, "collate": collate_fn, "reading": module.reading}
        terms["by"] = None if isinstance(by, str) else by
        module._read(lambda: source_in_memory(dataset, test, **terms))
        return module

    @classmethod
    def from_config(cls, options: dict[str, Any], **reading: Any) -> "SplitDataModule":
        """`reading` has the kind of `labels`, and `by`. A stored risk is never imported."""
        try:
            module = cls(**options)
        except TypeError as error:
            raise PBPriorError(f"The stored data settings are damaged: {error}.") from error
        module.reading = replace(module.reading, **reading)
        return module

    def with_source(self, source: Source) -> "SplitDataModule":
        """The same split, of other examples."""
        module = type(self).__new__(type(self))
        stale = ("order", "examples", "units", "sha256", "fingerprints", "repeats")
        vars(module).update({name: v for name, v in vars(self).items() if name not in stale})
        module._loaded = source
        return module

    def require_labels_of(self, risk: Risk) -> None:
        require(
            risk.labels == self.reading.labels,
            f"risk.kind {risk.kind} takes another kind of label than the SplitDataModule has read. "
            "Give it the same risk.",
        )

    def with_risk(self, risk: Risk) -> "SplitDataModule":
        """`risk` has been fitted."""
        self.require_labels_of(risk)
        module = copy.copy(self)
        module._loaded = replace(self.loaded, risk=risk)
        return module

    @property
    def risk(self) -> Risk:
        return self.loaded.risk

    def conformed_to(self, spec: dict[str, Any], classes: Sequence[str]) -> "SplitDataModule":
        source = conformed(self.loaded, spec, classes)
        return self if source is self.loaded else self.with_source(source)

    def read_as(self, preprocessing: dict[str, Any]) -> None:
        """Make `load` read a file as the run that stored this preprocessing did."""
        if preprocessing["kind"] == "table" or self.source.lower().endswith(".npz"):
            self.reading = replace(self.reading, stored=preprocessing)

    def load(self, device: torch.device | None = None, show_progress: bool = False) -> Source:
        """Read the source, once. A backbone runs on `device`."""
        if self._loaded is None:
            reading = replace(self.reading, device=device, show_progress=show_progress)
            return self._read(lambda: load_source(self.source, reading))
        return self._loaded

    def _read(self, read: Callable[[], Source]) -> Source:
        with collecting() as warnings:
            source = read()
        if self.reading.random_labels:
            source = with_random_labels(source, self.split_seed)
        self.reading = replace(self.reading, groups=source.groups, times=source.layout.times)
        self._loaded = replace(_checked(source, self.reading.shuffle), warnings=tuple(warnings))
        self.default_to_order("legacy" if source.built_in else "hashed")
        return self._loaded

    def default_to_order(self, kind: SplitOrder | None) -> None:
        """Sets the split order, unless one has been chosen already."""
        self.reading = replace(self.reading, split_order=self.reading.split_order or kind)

    @property
    def split_order(self) -> SplitOrder:
        self.load()
        return self.reading.split_order or "hashed"

    @property
    def assumptions(self) -> tuple[str, ...]:
        shared = self.split_order == "legacy" and not self.loaded.built_in
        # Given the column, single rows are independent draws. Groups may span several subgroups.
        spanning = self.loaded.subgroups is not None and self.loaded.groups is not None
        added = [_UNSHARED.format(self.split_seed)] * shared + [DECLARED_SUBGROUPS] * spanning
        added += [INDEPENDENT] * self.reading.independent
        return (*self.loaded.assumptions, *self.loaded.layout.assumptions, *added)

    @property
    def settings(self) -> DataSettings:
        """The settings that would build this DataModule again."""
        given = {field.name: getattr(self.reading, field.name) for field in fields(DataSettings)}
        return replace(DataSettings(**given), batch_size=self.batch_size)

    @property
    def loaded(self) -> Source:
        return self.load()

    @cached_property
    def order(self) -> torch.Tensor:
        """For each row of `examples`, its position in the data as it was given."""
        rows = len(self.loaded.train)
        return self.reading.shuffle.order(rows)

    @cached_property
    def examples(self) -> Examples:
        """The examples that were set aside for preprocessing, if any, and then S."""
        train = self.loaded.train
        return Subset(train, self.reading.shuffle.order(len(train)))

    @cached_property
    def sha256(self) -> str:
        digest = self.examples.sha256()
        units = None if self.loaded.groups is None else self.units.starts
        for more in (units, self.subgroups.codes if self.subgroups else None):
            if more is not None:
                digest = hashlib.sha256(digest.encode() + more.astype("<i8").tobytes()).hexdigest()
        return digest

    @property
    def subgroups(self) -> Subgroups | None:
        """The subgroup of each row of `examples`."""
        found = self.loaded.subgroups
        return found and found.of_rows(self.reading.shuffle.order(len(self.loaded.train)).numpy())

    @cached_property
    def units(self) -> Units:
        groups, order = self.loaded.groups, self.reading.shuffle.order(len(self.loaded.train))
        return Units.of(len(order), None if groups is None else groups[order.numpy()])

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return fingerprints_of(self.examples)

    @cached_property
    def repeats(self) -> np.ndarray:
        """Which rows of `examples` have the inputs of an earlier row, outside their own group."""
        return independence.repeats_among(
            self.fingerprints["exact"].numpy(), self.units.numbers_from(0)
        )

    def distinct(self, k: float) -> int | None:
        """How many examples of the bound set are no repeats, if others may be copies."""
        repeats = self.repeats[self.units.starts[self._prior_units(k) : -1]]
        return int((~repeats).sum()) if repeats.any() and not self.reading.independent else None

    def declared(self, independent: bool) -> "SplitDataModule":
        module = copy.copy(self)
        module.reading = replace(self.reading, independent=independent)
        return module

    def require_independent(self) -> None:
        """Refuses rows that may depend on each other in a way that no count allows for."""
        if not self.reading.independent:
            hashes, has_classes = self.fingerprints["exact"].numpy(), self.reading.labels == "class"
            require_independent(self.loaded, self.examples, hashes, self.repeats, has_classes)

    @property
    def input_spec(self) -> dict[str, Any]:
        return spec_of(self.examples.inputs(torch.tensor([0])))

    @property
    def m(self) -> int:
        return len(self.units) - self.units.before(self.loaded.set_aside)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return _shapes(self.examples)[0]

    def prior_size(self, k: float) -> int:
        """The number of rows in S_k, also with groups."""
        return int(self.units.starts[self._prior_units(k)])

    def _prior_units(self, k: float) -> int:
        """Those set aside, and ⌊km⌋ for k as written: in floats, 0.29 · 100 is below 29."""
        require(0 <= k < 1, f"k = {k} is outside [0, 1).")
        set_aside = len(self.units) - self.m
        cut = set_aside + math.floor(Fraction(str(k)) * self.m)
        if self.reading.times is None or cut == 0:
            return cut
        # No date may lie on both sides. The last one is always counted.
        times = self._first_times
        cut = min(times.searchsorted(times[cut - 1], "right"), times.searchsorted(times[-1]))
        require(
            cut >= set_aside,
            f"Nearly all {'rows have' if self.loaded.groups is None else 'groups begin at'} one "
            f"value of {self.reading.times.column}, so they cannot be split in time. Give "
            "--data.time a finer column, or none.",
        )
        return int(cut)

    @cached_property
    def _first_times(self) -> np.ndarray:
        """Of each unit. They never fall."""
        assert self.reading.times is not None
        rows = self.reading.shuffle.order(len(self.loaded.train)).numpy()
        return np.minimum.reduceat(self.reading.times.values[rows], self.units.starts[:-1])

    def prior_set(self, k: float) -> Examples:
        return Subset(self.examples, torch.arange(self.prior_size(k)))

    def permitted(self, ks: Sequence[float]) -> Examples:
        """What the user's code may be handed before any prior is finished: the smallest S_k.

        An empty S_k is passed over, since its prior is the initial weights.
        """
        return next((self.prior_set(k) for k in sorted(ks) if self.prior_size(k)), self.examples)

    def bound_set(self, k: float) -> Examples:
        """Independent examples: of each group, one random row."""
        return Subset(self.examples, torch.from_numpy(self.units.starts[self._prior_units(k) : -1]))

    def expected_rows(self, k: float) -> int:
        """The number of all rows, as estimated from the sizes of the groups in S_k."""
        return math.ceil(self.prior_size(k) * len(self.units) / max(self._prior_units(k), 1))

    def held_out(self, k: float) -> Examples:
        """Every row outside S_k."""
        return Subset(self.examples, torch.arange(self.prior_size(k), len(self.examples)))

    def held_out_groups(self, k: float) -> np.ndarray | None:
        return None if self.loaded.groups is None else self.units.numbers_from(self._prior_units(k))

    def describe(self, ks: Sequence[float] = ()) -> dict[str, Any]:
        period = None
        if times := self.reading.times:
            *since, last = map(times.text, self._first_times[[*map(self._prior_units, ks), -1]])
            period = {"column": times.column, "since": since, "last": last}
        return {
            "name": self.loaded.name,
            "classes": list(self.loaded.classes),
            "label": self.loaded.label,
            "group": None
            if self.loaded.groups is None
            else self.reading.group or self.loaded.layout.group or "group",
            "set_aside": len(self.units) - self.m,
            "sha256": self.sha256,
            "rows": len(self.examples),
            "unused_rows": len(self.loaded.train) - len(self.examples),
            "repeated_share": repeated_share(self.fingerprints["exact"]),
            "time": period,
        }

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "inputs": self.input_spec,
            "classes": list(self.loaded.classes),
            "sha256": self.sha256,
        }

    def prepare_data(self) -> None:
        if self._loaded is None:
            download(self.source, self.reading)

    def setup(self, stage: str | None = None) -> None:
        self.load(self._device)

    def train_dataloader(self) -> orders.Loader:
        """S in order for one epoch, then shuffled. A posterior gets its bound set instead."""
        if getattr(self._module, "serves_bound_set", False):
            return self._module.train_dataloader()
        examples = (
            self.examples if self.feeding.transform else resident(self.examples, self._device)
        )
        order = orders.coupled(len(examples), torch.initial_seed())
        return orders.Loader(examples, order, self.batch_size, self.feeding)

    def val_dataloader(self) -> Any:
        """The module's own, such as a posterior's bound set. No part of S validates SGD."""
        if self._module is not None and is_overridden("val_dataloader", self._module):
            return self._module.val_dataloader()
        is_fitting = self.trainer and self.trainer.state.fn == "fit"
        return orders.NoValidation() if is_fitting else self.test_dataloader()

    def test_dataloader(self) -> Any:
        if self._module is not None and is_overridden("test_dataloader", self._module):
            return self._module.test_dataloader()
        if self.loaded.test is None:
            raise PBPriorError(f"{self.loaded.name} has no test split. Give one as test=.")
        return orders.OnePass(self.loaded.test, self.batch_size)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """The user's own module gets numbers as its DataLoader would give them."""
        is_exact = isinstance(batch, Batch) and batch.labels.dtype == torch.float64
        if is_exact and not getattr(self._module, "takes_exact_labels", False):
            return replace(batch, labels=self.loaded.form.given(batch.labels))
        return batch

    @property
    def _module(self) -> Any:
        is_running = self.trainer and self.trainer.state.status == "running"
        return self.trainer.lightning_module if self.trainer and is_running else None

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")


def _shapes(examples: Examples) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape[1:]) for tensor in tensors(examples.inputs(torch.tensor([0])))]


def _checked(source: Source, shuffle: Shuffle) -> Source:
    shuffle.require_enough(len(source.train))
    if source.test is not None and source.train.lengths is None:
        require(
            _shapes(source.test) == _shapes(source.train),
            f"Training inputs have the shape {_shapes(source.train)} and test inputs "
            f"{_shapes(source.test)}. Use two parts of one data set.",
        )
    return source


_DECLARE = '--data.independent true (in Python, config={"data": {"independent": True}})'
_MOST_CELLS = 2_000_000


def require_independent(
    source: Source, shuffled: Examples, hashes: np.ndarray, repeats: np.ndarray, has_classes: bool
) -> None:
    """`hashes` and `repeats` are those of the `shuffled` examples."""
    layout, labels = source.layout, shuffled.labels.numpy()
    classes = list(source.classes) if has_classes else []
    doubts = independence.copied(hashes, repeats, labels, classes, layout.told_apart)
    if classes and (rows := _first(source, shuffled)) is not None and rows.ndim == 2:
        doubts += independence.interpolated(rows, labels[: len(rows)], classes)
    doubts += [unit.doubt("--data.group") for unit in layout.units]
    if not (doubts or layout.times or layout.is_declared or source.built_in):
        doubts = _in_the_order_given(source, has_classes)
    require_no_doubt(doubts, _DECLARE)


def _first(source: Source, examples: Examples, most: int = _MOST_CELLS) -> np.ndarray | None:
    """The first inputs, or a table's cells, if they are one array."""
    read = examples.identity if "columns" in source.preprocessing else examples.inputs
    if examples.lengths is not None or not isinstance(one := read(torch.tensor([0])), Tensor):
        return None
    rows = min(len(examples), most, max(_MOST_CELLS // max(one.numel(), 1), 200))
    return read(torch.arange(rows)).double().clamp(max=1e30).numpy()


def _in_the_order_given(source: Source, has_classes: bool) -> list[str]:
    if (inputs := _first(source, source.train, independence.MOST_ROWS)) is None:
        return []
    count, rows = len(inputs), inputs.reshape(len(inputs), -1)
    groups = np.arange(count) if source.groups is None else source.groups[:count]
    labels = source.train.labels[:count].numpy() if has_classes else np.zeros(count)
    some = rows[:, :: 1 + rows.shape[1] // independence.MOST_COLUMNS]
    doubts = independence.overlap(inputs, groups) or independence.alike(some, labels, groups)
    has_names = source.preprocessing["kind"] == "table" or "names" in source.preprocessing
    if doubts or has_names or inputs.ndim != 2 or rows.shape[1] >= independence.MOST_COLUMNS:
        return doubts
    import pandas as pd

    from pbprior.data.tables import identifiers

    return [
        f"The column {unit.column} of the array looks like the identifier of {unit.count:,} units "
        "with several rows each. Give its values as the group."
        for unit in identifiers.units(pd.DataFrame(rows).rename(columns=str), groups)
        if unit.are_alike
    ]
