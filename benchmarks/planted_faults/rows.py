"""Faults in how rows that may not be independent are split and counted."""

from dataclasses import replace
from typing import Any

from benchmarks.planted_faults.planting import Real, fault, skipped
from pbprior.bounds.ledger import Bounder
from pbprior.bounds.sample import Sample
from pbprior.data.groups import require_no_doubt
from pbprior.data.readers.tables.identifiers import units
from pbprior.data.readers.tables.times import in_order

_ROWS = "data/test_rows.py::"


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
    units,
    f"{_ROWS}test_an_identifier_is_found_however_the_table_arrives",
)
def _(real: Real, *_: Any, **__: Any) -> list[Any]:
    return []
