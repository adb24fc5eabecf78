"""The fields that `verify` cannot derive from others, under the sentence that it prints for them.

A name also covers the fields inside it. A test changes every field in turn, and requires that
`verify` either fails or lists it from here.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pbprior.certificate.records import Record

Table = Mapping[str, str]

ALWAYS: Table = {
    "The counts of errors. With the data, pbprior validate or evaluate counts again": (
        "counts holdout_errors holdout_losses confusion tallies distinct"
    ),
    "The rule, with its threshold, is the one with which the answers were counted": (
        "threshold rule.positive rule.score margin grid_size half_width"
    ),
    "The count of disagreements, and that the unlabelled inputs were a new sample": (
        "disagreements unlabelled.name also_in_training_data"
    ),
    "Each prior saw only S_k. With the data, pbprior audit tests that": "prior pretrained",
    "No look at the counted examples chose these, unless the guarantee's last words say so": (
        "delta wanted target ordered named family_size tuning seeds estimator inequality "
        "variances trade_offs"
    ),
    "The description of the data. The examples are independent, and new ones are like them": (
        "data.name data.label data.group data.rows data.sha256 set_aside repeated_share "
        "split_order unused_rows data.time"
    ),
    "Which file holds the model. --model FILE compares it with yours": "model.sha256 served",
    "No assumption or warning was removed or changed": "assumptions warnings doubts",
    "What takes no part in a bound": (
        "test_error distance_to_sgd prior_distance_to_sgd signature epochs training_error "
        "has_buffers headline versions summary runtime size speed float_size float_speed"
    ),
}
WITHOUT_RUN_FILES: Table = {
    "The KLs, the run's hashes and m, which need the run's folder": (
        "kl log_density_ratio prior_variance random_parameters rows.sha256 candidates.sha256 "
        "sgd.sha256 fingerprints_sha256"
    )
}
WITHOUT_ANY_FILES: Table = {
    "What only files beside the certificate could confirm": (
        "classes risk preprocessing_sha256 weights_sha256 files"
    )
}


_WHOLE = ("confusion", "tallies", "distinct", "claims", "versions", "holdout_losses", "summary")


def trusted(record: Record, *tables: Table) -> list[str]:
    """The sentences that concern this record, each with the names of its fields."""
    paths, lines = set(_paths(record, ".")), []
    for sentence, names in (entry for table in tables for entry in table.items()):
        if present := [n for n in names.split() if any(f".{n}." in path for path in paths)]:
            lines.append(f"{sentence} ({', '.join(present)}).")
    return lines


def _paths(part: Any, path: str) -> Iterator[str]:
    if part is None and path.endswith(".files."):
        return
    yield path
    if is_dataclass(part):
        part = {field.name: getattr(part, field.name) for field in fields(part)}
    if path.endswith(tuple(f".{name}." for name in _WHOLE)):
        return
    if isinstance(part, dict):
        for key, value in part.items():
            yield from _paths(value, f"{path}{key}.")
    elif isinstance(part, tuple):
        for item in part:
            yield from _paths(item, path)
