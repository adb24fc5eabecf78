"""Whether a valid certificate promises enough about the classifier that ships."""

from dataclasses import dataclass, replace

from pbprior.base.errors import require
from pbprior.bounds.claims import Claim
from pbprior.certificate.findings import Findings
from pbprior.certificate.issuing import Promise, promise
from pbprior.certificate.records import Record, RunRecord

_MOST_DELTA = 0.05
_GIVE_SHARES = "Give each limit as a share, such as 0.02."


def shipped(record: Record) -> Promise:
    """For a run, the network that `export` and `load` give, or Gibbs if they give none."""
    return promise(replace(record, headline="network") if isinstance(record, RunRecord) else record)


def doubts(record: Record) -> list[str]:
    """Why its bound may be false: a tuning note, or the doubts that it was issued with."""
    return [*record.doubts, *([record.tuning] if record.tuning else [])]


@dataclass(frozen=True)
class Gate:
    """The limits on the risk are in the label's units."""

    max_error: float | None = None
    min_recall: float | None = None
    max_delta: float | None = None
    min_coverage: float | None = None
    max_subgroup_error: float | None = None
    kind: str | None = None

    def __post_init__(self) -> None:
        limits = (self.min_recall, self.max_delta, self.min_coverage)
        require(
            all(limit is None or 0 <= limit <= 1 for limit in limits),
            _GIVE_SHARES,
        )

    def faults(self, findings: Findings) -> list[str]:
        """Each way in which a verified certificate falls short of the limits."""
        record = findings.certificate
        tested = shipped(record)
        faults = []
        if self.max_error is not None:
            faults += _above(self.max_error, tested, record, in_subgroups=False)
        if self.max_subgroup_error is not None:
            faults += _above(self.max_subgroup_error, tested, record, in_subgroups=True)
        if self.min_recall is not None:
            faults += _below(self.min_recall, tested, "recall")
        if self.min_coverage is not None:
            faults += _below(self.min_coverage, tested, "coverage")
        most = _MOST_DELTA if self.max_delta is None else self.max_delta
        if record.delta > most:
            faults.append(f"its δ is {record.delta:g}, above {most:g}, the --max_delta")
        if self.kind not in (None, record.risk["kind"]):
            faults.append(f"its risk is {record.risk['kind']}, and not {self.kind}")
        if findings.unchecked and tested.origin == "Gibbs":
            faults.append("its bound could not be checked")
        return faults + [f"it warns: {doubt.removesuffix('.')}" for doubt in doubts(record)]


def _above(limit: float, tested: Promise, record: Record, in_subgroups: bool) -> list[str]:
    """The faults against an upper limit on the risk."""
    kind, largest = record.risk["kind"], record.risk["limit"]
    require(
        0 <= limit <= largest,
        _GIVE_SHARES
        if largest == 1
        else f"Give each limit in the label's units, from 0 to {largest:g}.",
    )
    faults = []
    flags_one_class = tested.assessment and tested.assessment.positive is not None
    if flags_one_class and len(record.data["classes"]) > 2:
        faults.append("it tells one class from the rest, and claims no error over all the classes")
    claims = [c for c in tested.claims if "limit" in c and bool(c["where"]) == in_subgroups]
    worst = max(claims, key=lambda claim: claim["at_most"], default=None)
    if worst is None:
        faults.append("it claims nothing about subgroups")
    elif worst["at_most"] > limit:
        faults.append(
            f"its bound on the {kind}{_whose(worst)} is {worst['at_most']:.6g}, above {limit:g}"
        )
    return faults


def _below(limit: float, tested: Promise, rate: str) -> list[str]:
    """The faults against a lower limit on a rate, which every class and subgroup must meet."""
    claims = [claim for claim in tested.claims if claim["rate"] == rate]
    worst = min(claims, key=lambda claim: claim["at_least"], default=None)
    if worst is None:
        return [f"it claims no {rate}"]
    if worst["at_least"] < limit:
        return [f"it proves a {rate} of {worst['at_least']:.6g}{_whose(worst)}, below {limit:g}"]
    return []


def _whose(claim: Claim) -> str:
    where = "".join(f" where {by} is {name!r}" for by, name in (claim["where"] or {}).items())
    return where if claim["class"] is None else f" for {claim['class']!r}{where}"
