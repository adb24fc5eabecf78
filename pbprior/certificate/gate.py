"""Whether a valid certificate promises enough about the classifier that ships."""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from pbprior.base.errors import PBPriorError, require
from pbprior.bounds.claims import Claim, weakness
from pbprior.certificate.findings import Findings
from pbprior.certificate.issuing import Promise, promise
from pbprior.certificate.records import Record, RunRecord

_MOST_DELTA = 0.05
_GIVE_SHARES = "Give each limit as a share, such as 0.02."
_SIGNS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}
# Only the end is parsed, since the name of a class or a subgroup may hold any sign.
_REQUIREMENT = re.compile(r"(.+?)\s*([<>]=?)\s*([-+]?\d*\.?\d+(?:[eE][-+]?\d+)?)")
_MOST_LISTED = 20


def shipped(record: Record) -> Promise:
    """For a run, the network that `export` and `load` give, or Gibbs if they give none."""
    return promise(replace(record, headline="network") if isinstance(record, RunRecord) else record)


def doubts(record: Record) -> list[str]:
    """Why its bound may be false: a tuning note, or the doubts that it was issued with."""
    return [*record.doubts, *([record.tuning] if record.tuning else [])]


def name_of(claim: Claim) -> str:
    """As a requirement names it: recall[yes] where sex=F."""
    label = "" if claim["class"] is None else f"[{claim['class']}]"
    where = "".join(f" where {by}={name}" for by, name in (claim["where"] or {}).items())
    stated = f" at {claim['prevalence']:g}" if "prevalence" in claim else ""
    return f"{claim['rate']}{label}{stated}{where}"


def statement(claim: Claim) -> str:
    """Rounded to the safe side, so that it is a requirement that the claim meets."""
    is_upper = "at_most" in claim
    digits = Context(prec=4, rounding=ROUND_CEILING if is_upper else ROUND_FLOOR)
    value = digits.create_decimal(str(claim["at_most"] if is_upper else claim["at_least"]))
    return f"{name_of(claim)} {'<=' if is_upper else '>='} {float(value):g}"


@dataclass(frozen=True)
class Requirement:
    """A limit that each claim of this `name` must prove. A risk's is in the label's units.

    A name without a class needs a claim for every class, unless `of_claimed_classes`.
    """

    name: str
    sign: str
    limit: float
    of_claimed_classes: bool = False

    @classmethod
    def parse(cls, text: str) -> "Requirement":
        found = _REQUIREMENT.fullmatch(text.strip().replace("≤", "<=").replace("≥", ">="))
        if found is None:
            raise PBPriorError(
                f"The requirement {text!r} is no claim, sign and number. Write it like "
                '"recall[yes] >= 0.8" or "error where sex=F <= 0.1", in quotes.'
            )
        return cls(text.strip()[: len(found[1])], found[2], float(found[3]))

    def faults(self, record: Record) -> list[str]:
        tested, kind = shipped(record), record.risk["kind"]
        named = [claim for claim in tested.claims if self.name in _spellings(claim, kind)]
        if not named:
            return [f"it claims no {self.name}. {_listing(tested.claims)}"]
        is_upper = self.sign.startswith("<")
        worst = max(named, key=weakness)
        if is_upper != ("at_most" in worst):
            side = "upper" if is_upper else "lower"
            return [f"it proves no {side} limit on {self.name}. {_listing(tested.claims)}"]

        # A limit of 5 that was meant as 5% would pass every certificate.
        largest = record.risk["limit"] if worst["rate"] in (kind, "difference") else 1
        least = -largest if worst["rate"] == "difference" else 0
        in_units = f"Give each limit in the label's units, from {least:g} to {largest:g}."
        require(least <= self.limit <= largest, _GIVE_SHARES if largest == 1 else in_units)

        faults = []
        lacking = set(record.data["classes"]) - {claim["class"] for claim in named}
        is_for_all = worst["class"] is not None and not self.name.startswith(f"{worst['rate']}[")
        if lacking and is_for_all and worst["rate"] != "auc" and not self.of_claimed_classes:
            faults.append(f"it claims {name_of(worst)}, but not every class's. Name the class")
        flags_one_class = tested.assessment and tested.assessment.positive is not None
        if worst["rate"] == kind and flags_one_class and len(record.data["classes"]) > 2:
            faults.append(
                "it tells one class from the rest, and claims no error over all the classes"
            )
        proved = worst["at_most"] if is_upper else worst["at_least"]
        if not _SIGNS[self.sign](proved, self.limit):
            side = "equal to" if proved == self.limit else "above" if is_upper else "below"
            faults.append(f"its bound on {name_of(worst)} is {proved:.6g}, {side} {self.limit:g}")
        return faults


def _spellings(claim: Claim, kind: str) -> list[str]:
    """Without its class, a name covers every class. `risk` is whichever risk is certified."""
    rates = [name_of(claim | {"where": None})]
    if "prevalence" not in claim:
        rates.append(claim["rate"])
    if claim["rate"] == kind:
        rates.append("risk")
    places = [" everywhere"]
    if claim["where"] is None:
        places.append("")
    for by, name in (claim["where"] or {}).items():
        places += [f" where {by}={name}", f" where {by} = {name}", " in each subgroup"]
    return [rate + place for rate in rates for place in places]


def _listing(claims: Sequence[Claim]) -> str:
    listed = ", ".join(map(statement, claims[:_MOST_LISTED]))
    more = len(claims) - _MOST_LISTED
    return f"Its claims are {listed}" + (f", and {more:,} more" if more > 0 else "")


def faults(
    findings: Findings,
    requirements: Sequence[Requirement],
    max_delta: float | None,
    kind: str | None,
) -> list[str]:
    """Each way in which a verified certificate falls short."""
    max_delta = _MOST_DELTA if max_delta is None else max_delta
    require(0 <= max_delta <= 1, _GIVE_SHARES)
    record = findings.certificate
    found = [fault for requirement in requirements for fault in requirement.faults(record)]
    if record.delta > max_delta:
        found.append(f"its δ is {record.delta:g}, above {max_delta:g}, the --max_delta")
    if kind not in (None, record.risk["kind"]):
        found.append(f"its risk is {record.risk['kind']}, and not {kind}")
    if findings.unchecked and shipped(record).origin == "Gibbs":
        found.append("its bound could not be checked")
    return found + [f"it warns: {doubt.removesuffix('.')}" for doubt in doubts(record)]
