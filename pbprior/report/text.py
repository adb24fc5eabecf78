"""The table by k, and the sentence that says what is guaranteed."""

import re
from collections.abc import Sequence
from dataclasses import replace
from io import StringIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pbprior.base.errors import TUNING, one_line
from pbprior.bounds.deployable import Candidate
from pbprior.certificate.findings import Findings
from pbprior.certificate.gate import doubts, shipped
from pbprior.certificate.issuing import VALIDATION, Promise, promise
from pbprior.certificate.records import EvaluationRecord, ExportRecord, Record, RunRecord
from pbprior.report.numbers import Units, confidence, percent
from pbprior.report.numbers import ceiling as ceiling
from pbprior.report.numbers import chance as chance
from pbprior.report.sentences import Review

_CLASSIFIERS = {
    "Gibbs": "the Gibbs classifier at k = {k:.15g}, which draws fresh weights from the posterior "
    "for each prediction,",
    "drawn": "the network drawn from the posterior at k = {k:.15g}",
    "prior": "the prior's network at k = {k:.15g}",
    "sgd": "the SGD solution",
    "own": "your network",
    "evaluated": "the model behind these predictions",
}


def sentence(clause: str) -> str:
    return clause[:1].upper() + clause[1:]


def gibbs_table(certificate: RunRecord) -> tuple[list[str], list[list[str]]]:
    cell, name = Units(certificate.risk).cell, "error" if _is_error(certificate) else "loss"
    headers = ["k", "n", "KL", f"Gibbs {name}", "bound", "hold-out bound", f"test {name}"]
    return [*headers, "distance to SGD"], [
        [
            f"{row.k:.15g}",
            f"{row.n:,}",
            f"{row.kl:,.1f}",
            cell(row.empirical_risk),
            cell(row.bound, is_bound=True),
            cell(row.holdout_bound, is_bound=True),
            "–" if row.test_error is None else cell(row.test_error),
            f"{row.distance_to_sgd:.2f}",
        ]
        for row in certificate.rows
    ]


def holdout_note(certificate: RunRecord) -> str:
    note = "The hold-out bound is for comparison: it covers the prior's mean, at its own δ."
    untrained = " At k = 0 that network has seen none of the data, so it is no fair baseline."
    return note + untrained * (certificate.rows[0].k == 0 == certificate.data["set_aside"])


def _is_error(certificate: Record) -> bool:
    return certificate.risk["kind"] == "error"


def network_table(certificate: RunRecord) -> tuple[list[str], list[list[str]]]:
    units, is_error = Units(certificate.risk), _is_error(certificate)
    return ["", "k", "errors" if is_error else "mean loss", "bound"], [
        [
            f"{c.origin} network",
            f"{c.k:.15g}",
            f"{c.errors:,} of {rows_of(c):,}" if is_error else units.measured(mean_loss(c)),
            units.bound(c.bound),
        ]
        for c in certificate.deployable.candidates
    ]


def mean_loss(candidate: Candidate) -> float:
    summary = candidate.assessment.summary if candidate.assessment else None
    return summary["mean"] if summary else (candidate.errors or 0) / rows_of(candidate)


def ledger_rows(certificate: RunRecord | ExportRecord) -> list[list[str]]:
    """The ledger of the certificate's main classifier."""
    ledger = certificate.ledger
    if isinstance(certificate, RunRecord) and promise(certificate).origin != "Gibbs":
        ledger = certificate.deployable.ledger
    return [[entry.what, chance(entry.delta)] for entry in ledger]


def separate_deltas(certificate: RunRecord | ExportRecord) -> str:
    if isinstance(certificate, ExportRecord) and certificate.disagreement:
        return (
            "The run's δ has a share for one fixed network on one set of unlabelled inputs. Each "
            "further network or set spends that share again, and this bound does not pay for "
            "keeping the best of several."
        )
    return "The networks that a run stores share one δ, and its Gibbs classifier has another."


def tuning(certificate: Record) -> str:
    size = certificate.family_size
    if isinstance(certificate, EvaluationRecord):
        return "the model was neither trained nor chosen on them"
    if size == 1:
        # The posterior's optimiser was tuned on that data set, which a bound need not pay for.
        is_fashion = certificate.data["name"] == "Fashion-MNIST"
        but = " but the posterior's" if is_fashion else ""
        return f"no setting{but} was tuned on the bound set"
    count = f"{size:,}" if size < 10**7 else f"about {size:.1e}"
    if any(assumption.startswith(VALIDATION) for assumption in certificate.assumptions):
        return f"no more was tried on the bound set than the ks and validations in its δ/{count}"
    return f"its settings come from a family of {count} that was fixed in advance"


def review(certificate: Record, leading: Promise | None = None) -> Review:
    classes, units = certificate.data["classes"], Units(certificate.risk)
    return Review(leading or promise(certificate), classes, units)


def title(certificate: Record) -> str:
    leading = promise(certificate)
    if (leading.assessment and leading.assessment.rule) or not _is_error(certificate):
        return review(certificate).sentence(leading.claims[0]).rstrip(".")
    return f"Wrong at most {percent(leading.bound)} of the time"


def _classifier(certificate: Record, leading: Promise) -> str:
    name = _CLASSIFIERS[leading.origin].format(k=leading.k)
    if isinstance(certificate, ExportRecord) and certificate.conversion:
        return f"the {'8-bit ' * (certificate.conversion['format'] != 'onnx')}ONNX file of {name}"
    return name


def latest(certificate: Record, leading: Promise | None = None) -> str | None:
    """After a split by time, the examples that new ones must be like."""
    run = certificate.run if isinstance(certificate, ExportRecord) else certificate
    if not isinstance(run, RunRecord) or not (time := run.data["time"]):
        return None
    place = [row.k for row in run.rows].index((leading or promise(certificate)).k or 0)
    return (
        f"{run.rows[place].n:,} latest {'groups' if run.data['group'] else 'examples'} of "
        f"{run.data['name']} ({time['column']} from {time['since'][place]} to {time['last']})"
    )


def guarantee(certificate: Record, leading: Promise | None = None) -> str:
    """The main claim about a classifier, by default the one that the certificate leads with."""
    leading = leading or promise(certificate)
    classifier = _classifier(certificate, leading)
    rule = leading.assessment.rule if leading.assessment else None
    what = " and ".join(
        review(certificate, leading).sentence(claim).removeprefix("It ").rstrip(".")
        for claim in leading.claims[: 2 if rule else 1]
    )
    what = f"with its threshold {what}" if rule and not rule.covers else what
    if certificate.data["group"]:
        what += ", with each group weighted equally"
    new, units = ("their groups", "groups") if certificate.data["group"] else ("they", "examples")
    count = certificate.m + certificate.data["set_aside"]
    counted = latest(certificate, leading) or f"{count:,} {units} of {certificate.data['name']}"
    claim = (
        f"With probability at least {confidence(certificate.delta)}, {classifier} {what}, provided "
        f"that {new} and the {counted} are drawn independently from one distribution"
    )
    stated = certificate.tuning
    claim += "." if stated else f", and that {tuning(certificate)}."
    if leading.bound >= 1:
        claim += f" That says nothing: use more data, or a better prior. {TUNING}"
    return one_line(f"{claim} Tuning: {stated}" if stated else claim)


def gibbs_guarantee(certificate: RunRecord) -> str:
    return guarantee(replace(certificate, headline="gibbs"))


def claim_lines(certificate: Record) -> list[str]:
    """The claims that the last line leaves out."""
    shown = review(certificate)
    if shown.assessment is None:
        return []
    baseline = shown.assessment.baseline
    lines = list(map(one_line, shown.measurements())) or [
        f"Always answering the commonest class gets {baseline:.2%} of the checked rows wrong."
    ]
    if len(shown.promise.claims) > 1:
        lines += [
            "These claims hold together:",
            *(f"  - {one_line(line)}" for line in shown.sentences(3)),
        ]
    lines += shown.repeats()
    if shown.assessment.subgroups:
        lines += [shown.subgroup_lead, *_printed(*shown.subgroup_table())]
    return [*lines, *map(one_line, shown.rule_sentences())]


def rows_of(candidate: Candidate) -> int:
    return candidate.assessment.rows if candidate.assessment else candidate.n


def _named(candidate: Candidate) -> str:
    return _CLASSIFIERS[candidate.origin].format(k=candidate.k)


def deployable_note(certificate: RunRecord) -> str:
    deployable, bound = certificate.deployable, Units(certificate.risk).bound
    if not deployable.candidates:
        return "The Gibbs classifier was named in advance, so no single network can be exported."
    best = deployable.best()
    how = "the hold-out bound of" if best.origin == "prior" else "for"
    return (
        f"The tightest guarantee for a single network is {bound(best.bound)}, {how} "
        f"{_named(best)}. The run's networks share a δ of their own. pbprior export writes them."
    )


def notes(certificate: RunRecord) -> list[str]:
    found = [holdout_note(certificate)]
    if certificate.sgd["has_buffers"]:
        found.append("Distances leave out buffers, such as batch norm's. Those are the prior's.")
    if certificate.headline == "gibbs":
        return [*found, deployable_note(certificate), *conditions(certificate)]
    bound = one_line(Units(certificate.risk).bound(certificate.best.bound))
    found.append(
        f"The table is for the Gibbs classifier. Its bound is {bound}, at a δ "
        "of its own. The rest is for the network that export writes."
    )
    return [*found, *claim_lines(certificate), *conditions(certificate)]


def conditions(certificate: Record) -> list[str]:
    assumed = [f"Assumed: {one_line(line)}" for line in certificate.assumptions]
    return assumed + [f"Warning: {one_line(line)}" for line in certificate.warnings]


def network_evidence(certificate: ExportRecord) -> list[str]:
    measured, gap, inputs = certificate.measured, certificate.disagreement, certificate.unlabelled
    errors = (
        f"{measured.errors or 0:,} errors on the {rows_of(measured):,} examples of its bound set"
    )
    found = [f"It makes {errors}."] if _is_error(certificate) else []
    if gap and inputs:
        found = [
            f"Its bound has two parts. One is {percent(measured.bound)} for {_named(measured)}, "
            f"which makes {errors}. The other is {percent(gap.rate_upper)} for the two networks' "
            f"disagreement, on {gap.disagreements:,} of the {gap.inputs:,} inputs in "
            f"{one_line(inputs['name'])}. Of those inputs, "
            f"{inputs['also_in_training_data']:,} also occur in the training data."
        ]
    if facts := certificate.conversion:
        found.append(
            f"model.onnx {_cost(facts['size'], facts['speed'])} on the machine that made it."
        )
        if facts["float_size"] and facts["float_speed"]:
            found.append(f"In floats it {_cost(facts['float_size'], facts['float_speed'])}.")
    return found


def _cost(size: int, speed: float) -> str:
    return f"has {size / 1e6:,.3g} MB, and answers about {speed:,.0f} examples a second"


def other_bounds(certificate: ExportRecord) -> list[str]:
    bound, original = Units(certificate.risk).bound, certificate.unconverted
    shipped = promise(certificate).bound
    if certificate.conversion and original and not certificate.disagreement:
        own = " with its own threshold" * bool(certificate.rule)
        return [
            f"model.onnx has the bound {one_line(bound(shipped))}. Before conversion, "
            f"the network had {one_line(bound(original.bound))}{own}, at a δ of its own."
        ]
    best = min(certificate.candidates, key=lambda candidate: candidate.bound)
    if best.bound < shipped and not certificate.rule:
        return [f"A tighter guarantee, {one_line(bound(best.bound))}, holds for {_named(best)}."]
    return []


def network_notes(certificate: ExportRecord) -> list[str]:
    return [
        *network_evidence(certificate),
        *other_bounds(certificate),
        separate_deltas(certificate),
        *claim_lines(certificate),
        *conditions(certificate),
    ]


def terminal_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column, header in enumerate(headers):
        width = max(len(part) for part in [*header.split(), *(row[column] for row in rows)])
        table.add_column(Text(header), justify="right", max_width=width, overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def markdown_text(text: str) -> str:
    """Text that Markdown and HTML show as it is."""
    return re.sub(r"[\\`*_\[\]<>&|#!\n]", lambda match: f"&#{ord(match[0])};", text)


def markdown_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[markdown_text(cell) for cell in row] for row in (headers, *rows)]
    lines.insert(1, ["--:"] * len(headers))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _printed(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    headers, *rows = ([one_line(cell) for cell in row] for row in (headers, *rows))
    console = Console(file=StringIO(), width=120, force_jupyter=False, color_system=None)
    with console.capture() as table:
        console.print(terminal_table(headers, rows))
    return [line.rstrip() for line in table.get().splitlines()]


def plain(certificate: RunRecord) -> str:
    table = _printed(*gibbs_table(certificate))
    return "\n".join([*table, *notes(certificate), "", guarantee(certificate)])


def revalidation(stored: RunRecord, fresh: RunRecord | None) -> str:
    found = (
        plain(fresh)
        if fresh
        else "The counts agree. The inequality is outside code, and was not run."
    )
    return (
        f"{found}\nThese are fresh draws. The stored certificate, "
        f"{one_line(Units(stored.risk).cell(stored.best.bound, is_bound=True))} at "
        f"k = {stored.best.k:.15g}, is left as it is: keeping the better of two tries is not valid."
    )


def verification(findings: Findings) -> str:
    certificate = findings.certificate
    sections = {
        "Checked": findings.checked,
        "Not checked": findings.unchecked,
        "Taken on trust": [*findings.trusted, *map(sentence, certificate.assumptions)],
        "Warnings": certificate.warnings,
    }
    lines = []
    for title, items in sections.items():
        lines += [f"{title}:", *(f"  - {one_line(item)}" for item in items)] if items else []
    verdict = "The certificate holds up."
    if findings.unchecked and promise(certificate).origin == "Gibbs":
        verdict = "The evidence holds up, but the bound itself could not be checked. It claims:"
    elif certificate.doubts:
        verdict = "The arithmetic holds up, but read the warnings above."
    return "\n".join(
        [
            *lines,
            *claim_lines(certificate),
            "",
            f"{verdict} {guarantee(certificate)}",
        ]
    )


def gate_subject(certificate: Record) -> str:
    """What a gate tests, at which confidence, and why that may be false."""
    tested = shipped(certificate)
    which = _classifier(certificate, tested).partition(",")[0]
    if isinstance(certificate, RunRecord):
        is_gibbs = tested.origin == "Gibbs"
        which += (
            ", since no network can be exported" if is_gibbs else ", which export and load give"
        )
    lines = [f"\nThe gate tests {which}, at a confidence of {confidence(certificate.delta)}."]
    if tested != promise(certificate):
        lines.append(guarantee(certificate, tested))
    return "\n".join([*lines, *(f"Warning: {one_line(doubt)}" for doubt in doubts(certificate))])
