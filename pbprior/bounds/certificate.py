"""The certificate: what was measured, what was paid, and the bound that follows."""

import json
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from pbprior.bounds.accountant import Budget, LedgerEntry
from pbprior.bounds.deployable import Deployable
from pbprior.bounds.grids import GeometricGrid, ListGrid, Option
from pbprior.bounds.inequalities import clopper_pearson
from pbprior.bounds.monte_carlo import Counts, Estimator, risk_upper_bound
from pbprior.errors import require

FORMAT = 2
_MANY_REPEATS = 0.25


@dataclass(frozen=True)
class Row:
    """The guarantee at one k. docs/runs.md explains each field."""

    k: float
    n: int
    bound: float
    kl: float
    empirical_risk: float
    empirical_risk_upper: float
    holdout_bound: float
    holdout_errors: int
    test_error: float | None
    distance_to_sgd: float
    prior_distance_to_sgd: float
    prior_variance: Option
    trade_off: Option | None
    estimator: Estimator
    counts: Counts
    budget: Budget
    sha256: dict[str, str]

    @classmethod
    def from_evidence(
        cls,
        budget: Budget,
        counts: Counts,
        estimator: Estimator,
        kl: float,
        prior_variance: Option,
        holdout_errors: int,
        **described: Any,
    ) -> "Row":
        """Do the arithmetic. `described` holds the fields that take no part in it."""
        require(counts.n == budget.n, f"{counts.n} examples were counted, but n is {budget.n}.")
        risk_upper = risk_upper_bound(counts, estimator, budget.monte_carlo_delta)
        bound, trade_off = budget.bound(risk_upper, kl, prior_variance)
        return cls(
            n=budget.n,
            bound=bound,
            kl=kl,
            empirical_risk=counts.risk,
            empirical_risk_upper=risk_upper,
            holdout_bound=clopper_pearson(holdout_errors, budget.n, budget.holdout_delta),
            holdout_errors=holdout_errors,
            prior_variance=prior_variance,
            trade_off=trade_off,
            estimator=estimator,
            counts=counts,
            budget=budget,
            **described,
        )

    @classmethod
    def from_record(cls, row: dict[str, Any]) -> "Row":
        budget = row["budget"]
        grids = {n: budget[n] and _read_grid(budget[n]) for n in ("variances", "trade_offs")}
        nested: dict[str, Any] = {
            "prior_variance": Option(**row["prior_variance"]),
            "trade_off": row["trade_off"] and Option(**row["trade_off"]),
            "counts": Counts(**row["counts"]),
            "budget": Budget(**(budget | grids)),
        }
        return cls(**(row | nested))

    def bound_as_one_of(self, runs: int) -> float:
        """The bound when this row's run is picked from several, which then share one δ."""
        budget = replace(self.budget, pac_bayes_delta=self.budget.pac_bayes_delta / runs)
        risk_upper = risk_upper_bound(self.counts, self.estimator, budget.monte_carlo_delta / runs)
        return budget.bound(risk_upper, self.kl, self.prior_variance)[0]


@dataclass(frozen=True)
class Certificate:
    """With probability 1 − `delta`, the Gibbs error of every row is at most that row's bound."""

    delta: float
    m: int
    ledger: tuple[LedgerEntry, ...]
    rows: tuple[Row, ...]
    prior: str
    random_parameters: tuple[str, ...]
    data: dict[str, Any]
    sgd: dict[str, Any]
    seeds: dict[str, int]
    versions: dict[str, str]
    pretrained: bool = False
    assumptions: tuple[str, ...] = ()
    deployable: Deployable | None = None
    warnings: tuple[str, ...] = ()
    split_order: str = "hashed"

    def __repr__(self) -> str:
        from pbprior.report import text  # Late, so that this package stands alone.

        return text.plain(self)

    def _repr_html_(self) -> str:
        from pbprior.report import text

        return text.html(self)

    @property
    def best(self) -> Row:
        return min(self.rows, key=lambda row: row.bound)

    @property
    def bound(self) -> float:
        return self.best.bound

    @property
    def k(self) -> float:
        return self.best.k

    def to_record(self) -> dict[str, Any]:
        head = {"format": FORMAT, "classifier": "Gibbs", "bound": self.bound, "k": self.k}
        return head | asdict(self)

    def to_json(self) -> str:
        return json.dumps(self.to_record(), indent=2, allow_nan=False) + "\n"

    @classmethod
    def from_json(cls, text: str) -> "Certificate":
        """Reads it, and redoes its arithmetic."""
        from pbprior.verification import verify_text

        return verify_text(text)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Certificate":
        nested: dict[str, Any] = {
            "ledger": tuple(LedgerEntry(**entry) for entry in record["ledger"]),
            "rows": tuple(Row.from_record(row) for row in record["rows"]),
            "random_parameters": tuple(record["random_parameters"]),
            "assumptions": tuple(record["assumptions"]),
            "warnings": tuple(record["warnings"]),
            "deployable": record["deployable"] and Deployable.from_record(record["deployable"]),
        }
        return cls(**({field.name: record[field.name] for field in fields(cls)} | nested))


def require_format(record: dict[str, Any]) -> None:
    found = record.get("format")
    require(type(found) is int and found >= 1, "it is malformed (no format number)")
    require(
        found <= FORMAT,
        f"it has format {found}, and this version reads up to {FORMAT}. Upgrade pbprior",
    )


def repeat_warnings(share: float) -> list[str]:
    message = (
        f"{share:.0%} of the inputs occur more than once. If rows were copied or oversampled, they "
        "are not independent and the bound is false: remove the copies."
    )
    return [message] if share > _MANY_REPEATS else []


def _read_grid(grid: dict[str, Any]) -> ListGrid | GeometricGrid:
    if "options" in grid:
        return ListGrid(tuple(Option(**option) for option in grid["options"]))
    return GeometricGrid(**grid)
