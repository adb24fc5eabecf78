"""Faults in how the data is split and prepared, and in how related rows are counted."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch.nn import functional

from benchmarks.planted_faults.planting import Real, fault, skipped
from pbprior.bounds.ledger import Bounder
from pbprior.bounds.sample import Sample
from pbprior.data import orders
from pbprior.data.examples import Subset
from pbprior.data.independence import require_no_doubt
from pbprior.data.module import SplitDataModule
from pbprior.data.split import Shuffle
from pbprior.data.tables import columns
from pbprior.data.tables.dependence import in_order
from pbprior.data.tables.identifiers import of_units

_SPLIT = "data/test_split.py::"
_ORDER = f"{_SPLIT}test_the_order_comes_from_the_split_seed_alone"
_ROWS = "data/test_rows.py::"


@fault(
    "n counts the prior's examples",
    SplitDataModule.bound_set,
    f"{_SPLIT}test_the_two_sets_partition_s",
)
def _(real: Real, data: SplitDataModule, k: float) -> Any:
    return real(data, 0)


@fault(
    "The first epoch is shuffled again",
    orders.coupled,
    f"{_SPLIT}test_the_first_epoch_is_in_order_and_later_ones_are_not",
)
def _(real: Real, m: int, seed: int) -> Any:
    return orders.shuffled(m, seed)


@fault("The split is stratified by label", SplitDataModule.examples, _ORDER)
def _(real: Real, data: SplitDataModule) -> Any:
    examples = real(data)
    hot = functional.one_hot(examples.labels)
    place_in_class = (hot.cumsum(0) * hot / hot.sum(0).clamp(min=1)).sum(1)
    return Subset(examples, place_in_class.argsort(stable=True))


@fault("Tuning with data.limit sees the bound set", Shuffle._units, _ORDER)
def _(real: Real, shuffle: Shuffle, size: int) -> Any:
    return real(replace(shuffle, limit=None), size)[-(shuffle.limit or 0) :]


@fault(
    "The split shares NumPy's stream",
    Shuffle._units,
    f"{_SPLIT}test_rows_that_other_code_picks_with_the_same_seed_fall_on_both_sides",
)
def _(real: Real, shuffle: Shuffle, size: int) -> Any:
    return real(replace(shuffle, kind="legacy"), size)


@fault(
    "Rows of one group fall on both sides of the split",
    Shuffle.of,
    "cli/test_claims.py::test_no_group_falls_on_both_sides_or_counts_twice",
)
def _(real: Real, *given: Any) -> Any:
    return replace(real(*given), groups=None)


@fault(
    "A table's scales and categories come from all of S",
    columns.fit,
    "data/test_tables.py::test_preprocessing_sees_only_the_rows_set_aside",
)
def _(real: Real, frame: Any, leading: np.ndarray, *more: Any) -> Any:
    return real(frame, np.arange(len(frame)), *more)


@fault(
    "Repeats are counted as independent examples",
    Sample.readings,
    f"{_ROWS}test_repeats_are_counted_both_ways_unless_declared",
)
def _(real: Real, sample: Sample) -> list[Sample]:
    return [sample]


@fault(
    "A posterior's n counts the repeats",
    Bounder.bound,
    f"{_ROWS}test_a_posterior_is_bounded_on_the_distinct_examples_too",
)
def _(real: Real, bounder: Bounder, *terms: Any) -> Any:
    return real(replace(bounder, budget=replace(bounder.budget, distinct=None)), *terms)


@fault(
    "A table in order of a date is shuffled",
    in_order,
    f"{_ROWS}test_a_table_in_order_of_time_is_split_by_it",
)
def _(real: Real, frame: Any) -> list[str]:
    return []


skipped(
    "An oversampled class is certified",
    require_no_doubt,
    f"{_ROWS}test_an_oversampled_class_needs_a_declaration",
)


@fault(
    "An identifier of repeated units is passed over",
    of_units,
    f"{_ROWS}test_an_identifier_is_found_however_the_table_arrives",
)
def _(real: Real, *_: Any, **__: Any) -> list[Any]:
    return []
