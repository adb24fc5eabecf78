"""The parts of a certificate that follow from its other fields, for writers and `verify` alike."""

from collections.abc import Sequence
from typing import Any

from pbprior.base.plugins import is_outside
from pbprior.bounds.deployable import Candidate, Disagreement
from pbprior.certificates.records import Origin, Row, RunRecord

_MANY_REPEATS = 0.25
_FRESH_INPUTS = (
    "the unlabelled inputs were drawn independently from the same distribution, and played no "
    "part in training or choosing this network."
)


def repeat_warnings(share: float) -> list[str]:
    message = (
        f"{share:.0%} of the inputs occur more than once. If rows were copied or oversampled, they "
        "are not independent and the bound is false: remove the copies."
    )
    return [message] if share > _MANY_REPEATS else []


def outside_code(prior: str, inequality: str) -> list[str]:
    """The assumptions that a plugged-in prior or inequality adds."""
    claims = (("prior", prior, "reads nothing but S_k"), ("inequality", inequality, "is valid"))
    return [
        f"the {role} {name}, which is code from outside pbprior, {claim}."
        for role, name, claim in claims
        if is_outside(name)
    ]


def run_headline(rows: Sequence[Row]) -> dict[str, Any]:
    best = min(rows, key=lambda row: row.bound)
    return {"classifier": "Gibbs", "bound": best.bound, "k": best.k}


def export_headline(
    run: RunRecord, origin: Origin, measured: Candidate, gap: Disagreement | None
) -> dict[str, Any]:
    return {
        "classifier": "drawn network" if origin == "drawn" else "fixed network",
        "bound": (gap or measured).bound,
        "k": measured.k,
        "delta": run.delta,
        "m": run.m,
        "ledger": run.deployable.ledger,
        "assumptions": run.assumptions + ((_FRESH_INPUTS,) if gap else ()),
    }
