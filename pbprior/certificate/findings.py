"""What `verify` found wrong, what it confirmed, and what it must take on trust."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from pbprior.base.errors import require
from pbprior.certificate.records import Record

# Above the safety margins of `bounds`, and above the differences between libraries' logarithms.
ROUNDING = 1e-9

Table = Mapping[str, str]
"""The fields that follow from no others, under the sentence that `verify` prints for them.

A name also covers the fields inside it. A test changes every field in turn, and requires that
`verify` either fails or lists it from one of these tables.
"""
ALWAYS_TRUSTED: Table = {
    "The counts of errors. With the data, pbprior validate or evaluate counts again": (
        "counts holdout_errors holdout_losses confusion tallies distinct"
    ),
    "The rule, with its threshold, is the one with which the answers were counted": (
        "threshold rule.positive rule.score aims_at margin grid_size half_width"
    ),
    "The count of disagreements, and that the unlabelled inputs were a new sample": (
        "disagreements unlabelled.name also_in_training_data"
    ),
    "Each prior saw only S_k. With the data, pbprior audit tests that": "prior pretrained",
    "No look at the counted examples chose these, unless the guarantee's last words say so": (
        "delta wanted target ordered named family_size tuning seeds estimator inequality "
        "variances trade_offs method holdout_method"
    ),
    "The description of the data. The examples are independent, and new ones are like them": (
        "data.name data.label data.group data.rows data.sha256 set_aside repeated_share "
        "split_order unused_rows data.time"
    ),
    "Which file holds the model. --model FILE compares it with yours": "model.sha256 served",
    "No assumption or warning was removed or changed": "assumptions warnings doubts",
    "What takes no part in a bound": (
        "test_error distance_to_sgd prior_distance_to_sgd signature epochs training_error "
        "has_buffers headline versions summary curve runtime size speed float_size float_speed"
    ),
}
TRUSTED_WITHOUT_RUN: Table = {
    "The KLs, the run's hashes and m, which need the run's folder": (
        "kl log_density_ratio prior_variance random_parameters rows.sha256 candidates.sha256 "
        "sgd.sha256 fingerprints_sha256"
    )
}
TRUSTED_WITHOUT_FILES: Table = {
    "What only files beside the certificate could confirm": (
        "classes risk preprocessing_sha256 weights_sha256 files"
    )
}
# These may be large, and no table names a field inside them.
_OPAQUE = {"confusion", "tallies", "distinct", "claims", "versions", "holdout_losses", "summary"}


@dataclass
class Findings:
    certificate: Record
    faults: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    trusted: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What `verify` normally checks, and could not here."""

    def expect(self, holds: bool, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def same(self, name: str, stored: float, found: float, slack: float = 0.0) -> None:
        self.expect(
            math.isclose(stored, found, rel_tol=ROUNDING, abs_tol=slack),
            f"{name} is {stored:.12g}, and the evidence gives {found:.12g}.",
        )

    def trust(self, table: Table) -> None:
        """Lists those of the table's fields that this certificate has."""
        paths = set(_paths(self.certificate, "."))
        for sentence, names in table.items():
            present = [name for name in names.split() if any(f".{name}." in p for p in paths)]
            if present:
                self.trusted.append(f"{sentence} ({', '.join(present)}).")

    def require_none(self, file: str) -> None:
        listed = "".join(f"\n  - {fault}" for fault in self.faults)
        require(
            not self.faults,
            f"{file} does not hold up:{listed}\nDo not trust it. Ask for the original files.",
        )


def _paths(part: Any, path: str) -> Iterator[str]:
    """The path of each field, such as .rows.counts., with no places in lists."""
    yield path
    if path.split(".")[-2] in _OPAQUE:
        return
    if is_dataclass(part):
        part = {each.name: getattr(part, each.name) for each in fields(part)}
    if isinstance(part, dict):
        for key, value in part.items():
            yield from _paths(value, f"{path}{key}.")
    elif isinstance(part, tuple):
        for item in part:
            yield from _paths(item, path)
