"""The DataModule: S in a fixed random order, cut into S_k and the bound set."""

import copy
import hashlib
import inspect
import math
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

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
from pbprior.data.groups import DECLARED_SUBGROUPS, name_of_subgroups, require_enough
from pbprior.data.readers import in_memory
from pbprior.data.readers.datasets import Collate, loaders_of
from pbprior.data.readers.sources import download, load_source
from pbprior.data.reading import Reading
from pbprior.data.split import Shuffle, Units
from pbprior.settings import IN_MEMORY, DataSettings, SplitOrder

_UNSHARED = (
    "no rows were sampled, ordered or changed with NumPy's or pandas' random seed {}, which the "
    "legacy split order shares."
)
_DECLARE = '--data.independent true (in Python, config={"data": {"independent": True}})'
_PROBED_CELLS, _PROBED_NEIGHBOURS = 2_000_000, 3000


class SplitDataModule(LightningDataModule):
    """The data, and its split. The arguments are those of `DataSettings`.

    `risk` and `by` are as in `certify`. They say how the labels and the subgroups are read.
    `stored` is a finished run's preprocessing, as for `read_as`.
    """

    __signature__ = inspect.signature(DataSettings)

    def __init__(
        self,
        *args: Any,
        risk: Any = None,
        by: str | None = None,
        stored: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        settings = DataSettings(*args, **options)
        self.given_risk = RiskSettings.of(risk)
        labels = self.given_risk.built().labels
        self.reading = Reading(**asdict(settings), labels=labels, by=by, stored=stored)
        self._batch_size = settings.batch_size
        self.feeding = orders.Feeding(workers=settings.workers, augments=True)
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
        validation: Any = None,
        **options: Any,
    ) -> "SplitDataModule":
        """For data in memory. `options` are the constructor's, such as a DataFrame's `label`.

        By default a batch has 100 examples, or as many as a LightningDataModule gives it.
        """
        dataset, test, their_validation, their_batch_size = loaders_of(dataset, test)
        if batch_size is None:
            batch_size = their_batch_size or 100
        # Each of `group` and `by` is a column's name, or has a value for each example.
        module = cls(
            IN_MEMORY,
            split_seed=split_seed,
            batch_size=batch_size,
            limit=limit,
            split_order=split_order,
            group=group if isinstance(group, str) else None,
            by=name_of_subgroups(by),
            **options,
        )
        with collecting() as warnings:
            source = in_memory.load(
                dataset,
                module.reading,
                test=test,
                validation=their_validation if validation is None else validation,
                groups=None if isinstance(group, str) else group,
                by=None if isinstance(by, str) else by,
                collate=collate_fn,
            )
        module._keep(source, warnings)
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

    # Reading the data.

    def read_as(self, preprocessing: dict[str, Any]) -> None:
        """Makes `load` read the source as the run that stored this preprocessing did."""
        self.reading = replace(self.reading, stored=preprocessing)

    def default_to_order(self, kind: SplitOrder | None) -> None:
        """Sets the split order, unless one has been chosen already."""
        self.reading = replace(self.reading, split_order=self.reading.split_order or kind)

    def load(self, device: torch.device | None = None, show_progress: bool = False) -> Source:
        """Reads the source, once. A backbone runs on `device`."""
        if self._loaded is not None:
            return self._loaded
        reading = replace(self.reading, device=str(device or "cpu"), show_progress=show_progress)
        with collecting() as warnings:
            source = load_source(self.source, reading)
        return self._keep(source, warnings)

    def _keep(self, source: Source, warnings: list[str]) -> Source:
        require_enough(len(source.train), source.groups, self.reading.limit)
        if source.test is not None and source.train.lengths is None:
            require(
                _shapes(source.test) == _shapes(source.train),
                f"Training inputs have the shape {_shapes(source.train)} and test inputs "
                f"{_shapes(source.test)}. Use two parts of one data set.",
            )
        if self.reading.random_labels:
            source = with_random_labels(source, self.split_seed)
        self.default_to_order("legacy" if source.built_in else "hashed")
        self._loaded = replace(source, warnings=tuple(warnings))
        return self._loaded

    @property
    def batch_size(self) -> int:
        """With auto, a power of two from 128 to 1,024, which leaves about 100 steps in an epoch."""
        if self._batch_size == "auto":
            return min(max(128, 1 << (self.m // 128).bit_length()), 1024)
        return self._batch_size

    @batch_size.setter
    def batch_size(self, size: int | Literal["auto"]) -> None:
        """Lightning's Tuner may set it."""
        self._batch_size = size

    @property
    def loaded(self) -> Source:
        return self.load()

    @property
    def source(self) -> str:
        return self.reading.source

    @property
    def split_seed(self) -> int:
        return self.reading.split_seed

    @property
    def split_order(self) -> SplitOrder:
        self.load()
        return self.reading.split_order or "hashed"

    @property
    def settings(self) -> DataSettings:
        """The settings that would build this DataModule again."""
        given = {field.name: getattr(self.reading, field.name) for field in fields(DataSettings)}
        return replace(DataSettings(**given), batch_size=self._batch_size)

    @property
    def risk(self) -> Risk:
        return self.loaded.risk

    # Copies with one thing changed.

    def with_source(self, source: Source) -> "SplitDataModule":
        """The same split, of other examples."""
        module = copy.copy(self)
        for name, member in vars(SplitDataModule).items():
            if isinstance(member, cached_property):
                vars(module).pop(name, None)
        module._loaded = source
        return module

    def conformed_to(self, spec: dict[str, Any], classes: Sequence[str]) -> "SplitDataModule":
        source = conformed(self.loaded, spec, classes)
        return self if source is self.loaded else self.with_source(source)

    def with_risk(self, risk: Risk) -> "SplitDataModule":
        """`risk` has been fitted."""
        self.require_labels_of(risk)
        module = copy.copy(self)
        module._loaded = replace(self.loaded, risk=risk)
        return module

    def require_labels_of(self, risk: Risk) -> None:
        require(
            risk.labels == self.reading.labels,
            f"risk.kind {risk.kind} takes another kind of label than the SplitDataModule has read. "
            "Give it the same risk.",
        )

    def declared(self, independent: bool) -> "SplitDataModule":
        module = copy.copy(self)
        module.reading = replace(self.reading, independent=independent)
        return module

    # The split.

    @cached_property
    def order(self) -> Tensor:
        """For each row of `examples`, its position in the data as it was given."""
        source = self.loaded
        return Shuffle.of(self.reading, source.groups, source.layout.times).order(len(source.train))

    @cached_property
    def examples(self) -> Examples:
        """The examples that were set aside for preprocessing, if any, and then S."""
        return Subset(self.loaded.train, self.order)

    @cached_property
    def units(self) -> Units:
        groups = self.loaded.groups
        return Units.of(len(self.order), None if groups is None else groups[self.order.numpy()])

    @property
    def subgroups(self) -> Subgroups | None:
        """The subgroup of each row of `examples`."""
        found = self.loaded.subgroups
        return found and found.of_rows(self.order.numpy())

    @property
    def m(self) -> int:
        """The number of independent examples in S."""
        return len(self.units) - self.units.before(self.loaded.set_aside)

    def _prior_units(self, k: float) -> int:
        """Those set aside, and ⌊km⌋ for k as written: in floats, 0.29 · 100 is below 29."""
        require(0 <= k < 1, f"k = {k} is outside [0, 1).")
        set_aside = len(self.units) - self.m
        cut = set_aside + math.floor(Fraction(str(k)) * self.m)
        times = self.loaded.layout.times
        if times is None or cut == 0:
            return cut
        # No date may lie on both sides. The last one is always counted.
        starts = self._start_times
        cut = min(starts.searchsorted(starts[cut - 1], "right"), starts.searchsorted(starts[-1]))
        require(
            cut >= set_aside,
            f"Nearly all {'rows have' if self.loaded.groups is None else 'groups begin at'} one "
            f"value of {times.column}, so they cannot be split in time. Give "
            "--data.time a finer column, or none.",
        )
        return int(cut)

    @cached_property
    def _start_times(self) -> np.ndarray:
        """The earliest time of each unit, in rising order."""
        times = self.loaded.layout.times
        assert times is not None
        return np.minimum.reduceat(times.values[self.order.numpy()], self.units.starts[:-1])

    def prior_size(self, k: float) -> int:
        """The number of rows in S_k, also with groups."""
        return int(self.units.starts[self._prior_units(k)])

    def prior_set(self, k: float) -> Examples:
        return Subset(self.examples, torch.arange(self.prior_size(k)))

    def permitted(self, ks: Sequence[float]) -> Examples:
        """What the user's code may be handed before any prior is finished: the smallest S_k.

        An empty S_k is passed over, since its prior is the initial weights.
        """
        return next((self.prior_set(k) for k in sorted(ks) if self.prior_size(k)), self.examples)

    def bound_set(self, k: float) -> Examples:
        """Independent examples: of each group, one random row."""
        return Subset(self.examples, torch.from_numpy(self._bound_rows(k)))

    def _bound_rows(self, k: float) -> np.ndarray:
        return self.units.starts[self._prior_units(k) : -1]

    def held_out(self, k: float) -> Examples:
        """Every row outside S_k."""
        return Subset(self.examples, torch.arange(self.prior_size(k), len(self.examples)))

    def held_out_groups(self, k: float) -> np.ndarray | None:
        return None if self.loaded.groups is None else self.units.numbers_from(self._prior_units(k))

    def expected_rows(self, k: float) -> int:
        """The number of all rows, as estimated from the sizes of the groups in S_k."""
        return math.ceil(self.prior_size(k) * len(self.units) / max(self._prior_units(k), 1))

    # Rows that may not be independent.

    @cached_property
    def fingerprints(self) -> Fingerprints:
        return fingerprints_of(self.examples)

    @cached_property
    def repeats(self) -> np.ndarray:
        """Which rows of `examples` have the inputs of an earlier row, outside their own group."""
        hashes = self.fingerprints["exact"].numpy()
        return independence.repeats_among(hashes, self.units.numbers_from(0))

    def distinct(self, k: float) -> int | None:
        """How many examples of the bound set are no repeats, if others may be copies."""
        repeats = self.repeats[self._bound_rows(k)]
        return int((~repeats).sum()) if repeats.any() and not self.reading.independent else None

    def require_independent(self) -> None:
        """Refuses rows that may depend on each other in a way that no count allows for."""
        if self.reading.independent:
            return
        source, layout = self.loaded, self.loaded.layout
        hashes, labels = self.fingerprints["exact"].numpy(), self.examples.labels.numpy()
        classes = list(source.classes) if self.reading.labels == "class" else []
        doubts = independence.copied(hashes, self.repeats, labels, classes, layout.told_apart)
        rows = _first_rows(source, self.examples, most=_PROBED_CELLS) if classes else None
        if rows is not None and rows.ndim == 2:
            doubts += independence.interpolated(rows, labels[: len(rows)], classes)
        doubts += [identifier.doubt("--data.group") for identifier in layout.identifiers]
        if not (doubts or layout.times or layout.is_declared or source.built_in):
            doubts = self._doubts_in_the_order_given()
        independence.require_no_doubt(doubts, _DECLARE)

    def _doubts_in_the_order_given(self) -> list[str]:
        source = self.loaded
        inputs = _first_rows(source, source.train, most=_PROBED_NEIGHBOURS)
        if inputs is None:
            return []
        count = len(inputs)
        groups = np.arange(count) if source.groups is None else source.groups[:count]
        has_classes = self.reading.labels == "class"
        labels = source.train.labels[:count].numpy() if has_classes else np.zeros(count)
        doubts = independence.like_their_neighbours(inputs, labels, groups)
        # Columns with names were examined when they were read.
        if doubts or source.preprocessing["kind"] == "table" or "names" in source.preprocessing:
            return doubts
        return independence.unnamed_identifiers(inputs, groups)

    # What a certificate says about the data.

    @property
    def assumptions(self) -> tuple[str, ...]:
        source = self.loaded
        found = [*source.assumptions, *source.layout.assumptions]
        if self.split_order == "legacy" and not source.built_in:
            found.append(_UNSHARED.format(self.split_seed))
        # Given the column, single rows are independent draws. Groups may span several subgroups.
        if source.subgroups is not None and source.groups is not None:
            found.append(DECLARED_SUBGROUPS)
        if self.reading.independent:
            found.append(independence.INDEPENDENT)
        return tuple(found)

    @cached_property
    def sha256(self) -> str:
        """The hash of the shuffled examples, of their groups and of their subgroups."""
        digest = self.examples.sha256()
        units = None if self.loaded.groups is None else self.units.starts
        for more in (units, self.subgroups.codes if self.subgroups else None):
            if more is not None:
                digest = hashlib.sha256(digest.encode() + more.astype("<i8").tobytes()).hexdigest()
        return digest

    @property
    def input_spec(self) -> dict[str, Any]:
        return spec_of(self.examples.inputs(torch.tensor([0])))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return _shapes(self.examples)[0]

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "inputs": self.input_spec,
            "classes": list(self.loaded.classes),
            "sha256": self.sha256,
        }

    def describe(self, ks: Sequence[float] = ()) -> dict[str, Any]:
        """The record of the data in a certificate."""
        source, group, period = self.loaded, None, None
        if source.groups is not None:
            group = self.reading.group or source.layout.group or "group"
        if times := source.layout.times:
            period = {
                "column": times.column,
                "since": [times.text(self._start_times[self._prior_units(k)]) for k in ks],
                "last": times.text(self._start_times[-1]),
            }
        return {
            "name": source.name,
            "classes": list(source.classes),
            "label": source.label,
            "group": group,
            "set_aside": len(self.units) - self.m,
            "sha256": self.sha256,
            "rows": len(self.examples),
            "unused_rows": len(source.train) - len(self.examples),
            "repeated_share": repeated_share(self.fingerprints["exact"]),
            "time": period,
        }

    # Lightning's hooks.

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


def _first_rows(source: Source, examples: Examples, most: int) -> np.ndarray | None:
    """The first inputs, or a table's cells, if they are one array."""
    read = examples.identity if "columns" in source.preprocessing else examples.inputs
    if examples.lengths is not None or not isinstance(one := read(torch.tensor([0])), Tensor):
        return None
    rows = min(len(examples), most, max(_PROBED_CELLS // max(one.numel(), 1), 200))
    return read(torch.arange(rows)).double().clamp(max=1e30).numpy()
