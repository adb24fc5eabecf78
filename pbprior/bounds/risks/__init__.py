"""Risks, one in each file. A new subclass of Risk here adds a choice of risk.kind.

Nothing here imports torch. What training needs is written with the methods of its tensors.
"""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pbprior.base.errors import PBPriorError, require
from pbprior.base.plugins import Seam, is_outside
from pbprior.bounds.fields import RiskFacts
from pbprior.bounds.risks.risk import Risk

RISKS = Seam(Risk, __name__, "risk.kind")  # type: ignore[type-abstract]


@dataclass
class RiskSettings:
    """The loss whose mean is certified.

    Args:
        kind: For a class: error, top_k or cost. For a number: absolute_error or outside_tolerance.
            For several yes-or-no labels: hamming. Or your own: its import path, or class_path and
            init_args.
        k: For top_k, how many classes an answer may name.
        costs: For cost: {label: {answer: cost}}, or {label: cost of any wrong answer}, or a matrix
            with a row for each label, in their sorted order. A right answer costs 0 unless it is
            given.
        limit: For absolute_error, in the label's units. Larger misses count as this. With null,
            the range of the labels that are set aside for preprocessing.
        tolerance: For outside_tolerance, the largest miss that is fine.
        unit: Is printed with each amount, as in $ or kg.
    """

    kind: str | dict[str, Any] = "error"
    k: int | None = None
    costs: dict[Any, Any] | list[list[float]] | None = None
    limit: float | None = None
    tolerance: float | None = None
    unit: str | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            setattr(
                self, name, value.tolist() if isinstance(value, np.generic | np.ndarray) else value
            )
        for name in ("k", "limit", "tolerance"):
            value = getattr(self, name)
            require(
                isinstance(value, int | float | None), f"risk.{name} is {value!r}. Give a number."
            )
        require(isinstance(self.unit, str | None), f"risk.unit is {self.unit!r}. Give a text.")
        given: Any = self.costs
        if hasattr(
            given, "columns"
        ):  # A DataFrame, with a row for each label, in their sorted order.
            self.costs = given.to_dict("index")

    @classmethod
    def of(cls, given: Any) -> "RiskSettings":
        """From a dict of these settings, or from the kind alone."""
        if isinstance(given, RiskSettings):
            return given
        if not isinstance(given, Mapping) or "class_path" in given:
            return cls(dict(given) if isinstance(given, Mapping) else given or "error")
        unknown = set(given) - set(inspect.signature(cls).parameters)
        require(not unknown, f"risk has no setting {', '.join(unknown)}. See docs/settings.md.")
        return cls(**given)

    def built(self) -> Risk:
        given = {n: v for n, v in vars(self).items() if v is not None and n not in ("kind", "unit")}
        kind = RISKS.built_in.get(self.kind) if isinstance(self.kind, str) else None
        taken = inspect.signature(kind).parameters if kind else ()
        risk = (
            kind(**{n: given[n] for n in taken if n in given}) if kind else RISKS.chosen(self.kind)
        )
        if unused := [f"risk.{name}" for name in given if name not in taken]:
            raise PBPriorError(
                f"{', '.join(unused)} would go unused, since risk.kind is {risk.kind}. Give the "
                "kind that takes it, or leave it out."
            )
        require(
            not is_outside(risk.kind) or type(risk).predict is Risk.predict,
            f"{risk.kind} has its own predict, which load and export could not follow, since they "
            "import no code. Subclass pbprior.Risk, and make that choice in the network's forward.",
        )
        risk = copy.copy(risk)
        risk.unit = self.unit or risk.unit
        return risk


class _NotImported(Risk):
    def loss(self, predictions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        raise PBPriorError("a stored file is never allowed to import code")


def stored_risk(facts: RiskFacts, classes: Sequence[str]) -> Risk:
    """A risk of the user's own can then predict, and cannot count."""
    if is_outside(facts["kind"]):
        return _NotImported().restored(facts, classes)
    try:
        risk = RiskSettings(facts["kind"], **facts["parameters"]).built()
    except TypeError as error:
        raise PBPriorError(f"The stored risk is malformed: {error}.") from error
    return risk.restored(facts, classes)


ERROR_RISK = RISKS.named("error")
