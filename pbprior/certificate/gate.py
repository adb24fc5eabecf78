"""Whether a valid certificate promises enough about the classifier that ships."""

from dataclasses import dataclass, replace

from pbprior.base.errors import require
from pbprior.bounds.claims import Claim
from pbprior.certificate.findings import Findings
from pbprior.certificate.issuing import Promise, promise
from pbprior.certificate.records import Record, RunRecord

_MOST_DELTA = 0.05


def shipped(record: Record) -> Promise:
    """For a run, the network that `export` and `load` give, or Gibbs if they give none."""
    return promise(replace(record, headline="network") if isinstance(record, RunRecord) else record)


def doubts(record: Record) -> list[str]:
    """Why its bound may be false: a tuning note, or the warnings of a format before 4."""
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
            "Give each limit as a share, such as 0.02.",
        )

    def faults(self, findings: Findings) -> list[str]:
        record, tested = findings.certificate, shipped(findings.certificate)
        faults = self._of_claims(tested, record)
        most = _MOST_DELTA if self.max_delta is None else self.max_delta
        if record.delta > most:
            faults.append(f"its δ is {record.delta:g}, above {most:g}, the --max_delta")
        if self.kind not in (None, record.risk["kind"]):
            faults.append(f"its risk is {record.risk['kind']}, and not {self.kind}")
        if findings.unchecked and tested.origin == "Gibbs":
            faults.append("its bound could not be checked")
        return faults + [f"it warns: {doubt.removesuffix('.')}" for doubt in doubts(record)]

    def _of_claims(self, tested: Promise, record: Record) -> list[str]:
        kind, faults = record.risk["kind"], []
        for limit, in_subgroups in ((self.max_error, False), (self.max_subgroup_error, True)):
            if limit is None:
                continue
            require(
                0 <= limit <= record.risk["limit"],
                "Give each limit as a share, such as 0.02."
                if record.risk["limit"] == 1
                else f"Give each limit in the label's units, from 0 to {record.risk['limit']:g}.",
            )
            is_flagging = tested.assessment and tested.assessment.positive is not None
            if is_flagging and len(record.data["classes"]) > 2:
                faults.append(
                    "it tells one class from the rest, and claims no error over all the classes"
                )
            claims = [c for c in tested.claims if "limit" in c and bool(c["where"]) == in_subgroups]
            worst = max(claims, key=lambda claim: claim["at_most"], default=None)
            if worst is None:
                faults.append("it claims nothing about subgroups")
            elif worst["at_most"] > limit:
                faults.append(
                    f"its bound on the {kind}{_whose(worst)} is {worst['at_most']:.6g}, above "
                    f"{limit:g}"
                )
        for rate, limit in (("recall", self.min_recall), ("coverage", self.min_coverage)):
            claims = [claim for claim in tested.claims if claim["rate"] == rate]
            worst = min(claims, key=lambda claim: claim["at_least"], default=None)
            if limit is not None and worst is None:
                faults.append(f"it claims no {rate}")
            elif limit is not None and worst and worst["at_least"] < limit:
                faults.append(
                    f"it proves a {rate} of {worst['at_least']:.6g}{_whose(worst)}, below {limit:g}"
                )
        return faults


def _whose(claim: Claim) -> str:
    where = "".join(f" where {by} is {name!r}" for by, name in (claim["where"] or {}).items())
    return where if claim["class"] is None else f" for {claim['class']!r}{where}"
