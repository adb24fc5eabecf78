"""What a reviewer is told about one classifier, in words that need no PAC-Bayes."""

from dataclasses import dataclass
from decimal import ROUND_FLOOR, Decimal

import numpy as np

from pbprior.bounds.claims import Assessment, Claim
from pbprior.bounds.rates import ABSTAINED, DOUBTFUL, INVALID, OTHER
from pbprior.certificate.issuing import Promise
from pbprior.report.numbers import Units, amount, percent

_WORDS = {
    "coverage": "It has the label in its {2} for at least {0} of new examples.",
    "recall": "It finds at least {} of the class {}.",
    "precision": "It is right at least {} of the times that it answers {}.",
    "false_alarms": "It flags at most {} of the examples that are not {}.",
    "answered": "It answers at least {} of new examples, and abstains on the rest.",
    "answered_error": "It is wrong on at most {} of the examples that it answers.",
}
_SCORES = {
    "given": "its score is",
    "log_odds": "the log-odds of {} are",
    "outputs": "the network's output for {}, less the log-sum-exp of the others, is",
}
_WITHIN_GROUPS = ("recall", "false_alarms")
_MOST_SHOWN, _MOST_LISTED = 40, 300

_LEAST_COST = "It answers with the class of least expected cost under its probabilities."


def value(claim: Claim) -> str:
    """A rate's claimed value, as a percentage."""
    if "at_most" in claim:
        return percent(claim["at_most"])
    # As it is written, so that a promised 0.8 is not shown as 79.99%.
    return f"{Decimal(str(claim['at_least'])).quantize(Decimal('0.0001'), ROUND_FLOOR).scaleb(2)}%"


def answer_name(answer: int, classes: list[str], positive: int | None) -> str:
    if answer == OTHER and positive is not None:
        return f"not {classes[positive]}"
    return classes[answer] if 0 <= answer < len(classes) else ""


@dataclass(frozen=True)
class Review:
    promise: Promise
    classes: list[str]
    units: Units

    @property
    def assessment(self) -> Assessment | None:
        return self.promise.assessment

    def sentence(self, claim: Claim) -> str:
        rule = self.assessment.rule if self.assessment else None
        if "limit" not in claim:
            words = _WORDS[claim["rate"]]
            if self.assessment and self.assessment.grouped and claim["rate"] in _WITHIN_GROUPS:
                words = f"{words[:-1]}, on average over the new groups that have any."
            words = words.format(value(claim), claim["class"], rule and rule.covers)
        elif rule and rule.abstains:
            words = f"It is wrong, or abstains, on at most {value(claim)} of new examples."
        elif rule and rule.positive is not None and len(self.classes) > 2:
            words = f"It puts at most {value(claim)} of new examples on the wrong side."
        else:
            words = f"It {self.units.promise(claim['at_most'])}."
        for by, name in (claim["where"] or {}).items():
            words = f"Where {by} is {name}, it{words.removeprefix('It')}"
        return words + " There were no such examples, so that says nothing." * (claim["n"] == 0)

    def sentences(self, each: int) -> list[str]:
        """The claims outside subgroups. Of recalls and of precisions, only the `each` weakest."""
        claims = [claim for claim in self.promise.claims if claim["where"] is None]
        hidden: list[Claim] = []
        for rate in ("recall", "precision"):
            hidden += sorted((c for c in claims if c["rate"] == rate), key=lambda c: c["at_least"])[
                each:
            ]
        left_out = set(map(id, hidden))
        lines = [self.sentence(claim) for claim in claims if id(claim) not in left_out]
        return lines + (
            [f"The other {len(hidden)} claims about classes are at least as strong."]
            if hidden
            else []
        )

    @property
    def subgroup_lead(self) -> str:
        is_grouped = self.assessment and self.assessment.grouped
        within = ", on average over the new groups that have rows in it" * bool(is_grouped)
        return f"And with them, for each subgroup{within}:"

    def subgroup_table(self) -> tuple[list[str], list[list[str]]]:
        """A row for each subgroup. Of the claims about classes, only the weakest of each rate."""
        assert self.assessment is not None
        by, cells = self.assessment.by or "", {}
        for claim in sorted(self.promise.claims, key=lambda claim: -claim.get("at_least", 0)):
            cells[(claim["where"] or {}).get(by), claim["rate"]] = claim
        rates = {c["rate"]: c for c in self.promise.claims if c["where"] is None}
        is_targeted = self.assessment.rule is not None

        def cell(claim: Claim) -> str:
            if "limit" in claim:
                return self.units.at_most(claim["at_most"])
            named = claim["class"] is not None and not is_targeted
            return value(claim) + f" ({claim['class']})" * named

        def header(rate: str, claim: Claim) -> str:
            name = self.units.title if "limit" in claim else rate.replace("_", " ")
            lowest = "lowest " * (claim["class"] is not None and not is_targeted)
            return f"{lowest}{name} {'≤' if 'at_most' in claim else '≥'}"

        counted = next(rate for rate, claim in rates.items() if "limit" in claim)
        rows = [
            [name, f"{cells[name, counted]['n']:,}", *(cell(cells[name, rate]) for rate in rates)]
            for name in self.assessment.subgroups
        ]
        units = "groups" if self.assessment.grouped else "examples"
        return [by, units, *(header(*pair) for pair in rates.items())], rows

    def measurements(self) -> list[str]:
        """What was seen on the checked rows, for a risk other than the error, or for a coverage."""
        summary = self.assessment.summary if self.assessment else None
        if summary is None:
            return []
        mean, baseline = (self.units.measured(summary[n]) for n in ("mean", "baseline"))
        found = [
            f"On the {summary['rows']:,} checked rows its {self.units.title} is {mean}, and that "
            f"of the best answer that ignores the input is {baseline}."
        ]
        if self.units.risk["kind"] == "absolute_error":
            found.append(f"{summary['at_limit']:,} of its misses there reach the limit.")
        if "set_size" in summary:
            found.append(f"Its sets there hold {summary['set_size']:.2f} classes on average.")
        return found

    def repeats(self) -> list[str]:
        found = self.assessment
        if not (found and found.distinct):
            return []
        return [
            "Some of the checked rows repeat another's inputs, and may be copies. So each claim "
            "was counted with and without them, and the weaker stands. If they were drawn "
            "independently, declaring so gives tighter claims."
        ]

    def bars(self) -> list[tuple[str, str, str]]:
        """The measured, the proved and the baseline risk, each as a title, a length and a text."""
        found, units, bound = self.assessment, self.units, self.promise.bound
        if found is None or found.subgroups or units.risk["labels"] == "number":
            return []  # Those have their own pictures.
        tally = found.tallies.get("error" if found.summary is None else "risk")
        seen = tally.mean if tally else (found.errors or 0) / found.rows
        what = "wrong or no answer" if found.rule and found.rule.abstains else units.title
        bars = [
            (f"{what.capitalize()} on the checked examples", seen, units.measured(seen)),
            ("Proved for new examples: at most", bound, units.bound(bound)),
            ("For the best constant answer", found.baseline, units.measured(found.baseline)),
        ]
        longest = max(share for _, share, _ in bars)
        return [(title, f"{100 * share / longest:.1f}", text) for title, share, text in bars]

    def class_table(self) -> tuple[list[str], list[list[str]]]:
        assert self.assessment is not None
        claimed: dict[tuple, Claim] = {
            (c["rate"], c["class"]): c for c in self.promise.claims if c["where"] is None
        }
        rates = [r for r in ("recall", "precision") if any(r == rate for rate, _ in claimed)]
        counts = self.assessment.class_counts(len(self.classes))
        rows = [
            [
                name,
                f"{count:,}",
                *(value(claimed[r, name]) if (r, name) in claimed else "–" for r in rates),
            ]
            for name, count in zip(self.classes[:_MOST_LISTED], counts, strict=False)
        ]
        return ["class", "examples", *(f"{rate} ≥" for rate in rates)], rows

    def confusion(self) -> tuple[list[str], list[list[str]]]:
        """A matrix, or for very many classes a list of the commonest mistakes."""
        found = self.assessment
        assert found is not None

        def name(answer: int) -> str:
            words = {ABSTAINED: "no answer", INVALID: "invalid", DOUBTFUL: "wrong or no answer"}
            return answer_name(answer, self.classes, found.positive) or words.get(
                answer, "no class"
            )

        if len(self.classes) > _MOST_SHOWN:
            places = np.flatnonzero(found.mistakes)
            order = np.argsort(-found.outcomes.counts[places], kind="stable")[:_MOST_SHOWN]
            wrong = (found.confusion[place] for place in places[order])
            rows = [[name(label), name(answer), f"{n:,}"] for label, answer, n in wrong]
            return ["true class", "answer", "examples"], rows
        cells = {(label, answer): count for label, answer, count in found.confusion}
        given = {answer for _, answer in cells}
        answers = sorted(
            given if found.positive is not None else given | set(range(len(self.classes))),
            key=lambda a: (a < 0, abs(a)),
        )
        rows = [
            [title, *(f"{cells[label, a]:,}" if (label, a) in cells else "·" for a in answers)]
            for label, title in enumerate(self.classes)
        ]
        return ["true ↓, answer →", *map(name, answers)], rows

    def rule_sentences(self) -> list[str]:
        chooses = self.units.risk["kind"] == "cost" and self.promise.origin != "evaluated"
        return [_LEAST_COST] * chooses + self._costs() + self._threshold_sentences()

    def _costs(self) -> list[str]:
        costs = self.units.risk["parameters"].get("costs", ())
        if not 0 < len(costs) <= 4:
            return ["The table of costs is in certificate.json."] * bool(costs)
        each = [
            f"{self.units.amount(cost)} for answering {answer} where it is {label}"
            for label, row in zip(self.classes, costs, strict=False)
            for answer, cost in zip(self.classes, row, strict=False)
            if cost
        ]
        return [f"The costs are {', '.join(each)}."]

    def _threshold_sentences(self) -> list[str]:
        rule, unit = self.assessment and self.assessment.rule, self.units.risk["unit"]
        if not (rule and self.assessment):
            return []
        if rule.half_width is not None and self.assessment.has_varying_widths:
            return [
                f"Its interval is the prediction ± {amount(-rule.threshold, unit)} × the example's "
                f"relative width. On the checked rows, that is ± {amount(rule.half_width, unit)} "
                "on average."
            ]
        if rule.half_width is not None:
            return [f"Its interval is the prediction ± {amount(rule.half_width, unit)}."]
        if rule.covers:
            score = "score" if rule.score == "given" else "log-probability"
            return [f"Its set holds each class whose {score} is at least {rule.threshold!r}."]
        action, whose = "It answers only", "its answer"
        if rule.positive is not None:
            action, whose = f"It answers {self.classes[rule.positive]}", "that class"
        score = _SCORES[rule.score].format(whose)
        found = [f"{action} where {score} at least {rule.threshold!r}."]
        if rule.margin:
            found.append(
                f"Rounding may move that number by {rule.margin:.2g}, so examples that near the "
                "threshold were counted against the claims."
            )
        return found
