"""What each command prints about a certificate, and tables for the terminal and for Markdown.

An output is its details, an empty line, and then the guarantee in one sentence.
"""

import re
from collections.abc import Sequence
from io import StringIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pbprior.base.errors import one_line
from pbprior.certificate.findings import Findings
from pbprior.certificate.gate import doubts, shipped
from pbprior.certificate.issuing import promise
from pbprior.certificate.records import ExportRecord, Record, RunRecord
from pbprior.report import sentences, tables
from pbprior.report.numbers import Units, confidence


def plain(certificate: Record) -> str:
    """What `fit`, `export` and `evaluate` print."""
    return _printable([*details(certificate), "", sentences.guarantee(certificate)])


def details(certificate: Record) -> list[str]:
    """The lines that go with the guarantee."""
    if isinstance(certificate, RunRecord):
        return [*_table_lines(*tables.by_k(certificate)), *run_notes(certificate)]
    lines = []
    if isinstance(certificate, ExportRecord):
        lines += sentences.network_evidence(certificate)
        lines += sentences.other_bounds(certificate)
        lines.append(sentences.separate_deltas(certificate))
    return [*lines, *_claim_lines(certificate), *_conditions(certificate)]


def run_notes(certificate: RunRecord) -> list[str]:
    """The lines under a run's table."""
    if certificate.sgd is None:
        return [one_line(line) for line in (*_claim_lines(certificate), *_conditions(certificate))]
    lines = [sentences.holdout_note(certificate)]
    if certificate.sgd["has_buffers"]:
        lines.append("Distances leave out buffers, such as batch norm's. Those are the prior's.")
    if certificate.headline == "gibbs":
        lines.append(sentences.deployable_note(certificate))
    else:
        bound = Units(certificate.risk).bound(certificate.best.bound)
        lines.append(
            f"The table is for the Gibbs classifier. Its bound is {bound}, at a δ of its own. "
            "The rest is for the network that export writes."
        )
        lines += _claim_lines(certificate)
    return [one_line(line) for line in (*lines, *_conditions(certificate))]


def revalidation(stored: RunRecord, fresh: RunRecord | None) -> str:
    """What `validate` prints. `fresh` is None if the inequality is the user's own."""
    if not stored.gibbs_rows:
        return _printable([f"The counts agree. {sentences.guarantee(stored)}"])
    found = "The counts agree. The inequality is outside code, and was not run."
    if fresh:
        found = plain(fresh)
    bound = one_line(Units(stored.risk).cell(stored.best.bound, is_bound=True))
    return (
        f"{found}\nThese are fresh draws. The stored certificate, {bound} at "
        f"k = {stored.best.k:.15g}, is left as it is: keeping the better of two tries is not valid."
    )


def verification(findings: Findings, details: bool = True) -> str:
    """What `verify` prints."""
    certificate = findings.certificate
    sections = {
        "Checked": findings.checked,
        "Not checked": findings.unchecked,
        "Taken on trust": [*findings.trusted, *map(sentences.capitalised, certificate.assumptions)],
        "Warnings": certificate.warnings,
    }
    lines = []
    for title, items in sections.items():
        if items:
            lines += [f"{title}:", *_bullets(items)]
    if findings.unchecked and promise(certificate).origin == "Gibbs":
        verdict = "The evidence holds up, but the bound itself could not be checked. It claims:"
    elif certificate.doubts:
        verdict = "The arithmetic holds up, but read the warnings above."
    else:
        verdict = "The certificate holds up."
    lines += _claim_lines(certificate)
    return _printable([*lines, "", f"{verdict} {sentences.guarantee(certificate)}"])


def gate_subject(certificate: Record) -> str:
    """What a gate tests, at which confidence, and why that may be false."""
    tested = shipped(certificate)
    which = sentences.classifier(certificate, tested)
    if tested.origin == "Gibbs":
        which += ", since no network can be exported"
    elif isinstance(certificate, RunRecord):
        which += ", which export and load give"
    lines = ["", f"The gate tests {which}, at a confidence of {confidence(certificate.delta)}."]
    if tested != promise(certificate):
        lines.append(sentences.guarantee(certificate, tested))
    return _printable([*lines, *(f"Warning: {doubt}" for doubt in doubts(certificate))])


def _claim_lines(certificate: Record) -> list[str]:
    """The claims that the guarantee leaves out, and what was measured beside them."""
    assessment = promise(certificate).assessment
    if assessment is None:
        return []
    units = Units(certificate.risk)
    lines = sentences.measurements(assessment, units)
    if len(assessment.claims) > 1:
        lines += ["These claims hold together:", *_bullets(sentences.claims(certificate))]
    lines += sentences.repeats(assessment)
    if assessment.subgroups:
        lines.append(sentences.subgroup_lead(assessment))
        lines += _table_lines(*tables.subgroups(assessment, units))
    return lines + sentences.decision(certificate)


def _conditions(certificate: Record) -> list[str]:
    assumed = [f"Assumed: {line}" for line in certificate.assumptions]
    return assumed + [f"Warning: {line}" for line in certificate.warnings]


def _bullets(items: Sequence[str]) -> list[str]:
    return [f"  - {item}" for item in items]


def _printable(lines: Sequence[str]) -> str:
    """Every line is escaped here, so that no name in the data can control the terminal."""
    return "\n".join(map(one_line, lines))


def _table_lines(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    # Escaped before the columns are measured.
    table = terminal_table(list(map(one_line, headers)), [list(map(one_line, r)) for r in rows])
    console = Console(file=StringIO(), width=120, force_jupyter=False, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().splitlines()]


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
