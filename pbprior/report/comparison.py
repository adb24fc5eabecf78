"""Several runs side by side: the price of picking the best, the figure and the table."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import mean, stdev
from typing import cast

from matplotlib.figure import Figure, SubFigure

from pbprior.base.errors import as_cell, one_line
from pbprior.base.plugins import is_outside
from pbprior.bounds.fields import RiskFacts
from pbprior.certificate.gate import doubts
from pbprior.certificate.records import AnyRow, RunRecord
from pbprior.certificate.reissue import reissued
from pbprior.report import figures
from pbprior.report.numbers import Units, confidence

_SPREAD = (
    "Means and standard deviations (sd) are over seeds and splits. They describe these runs, and "
    "are no guarantee."
)
_LATEX = {c: f"\\{c}" for c in "#$%&_{}"} | {c: f"{{{c}}}" for c in "[]*-`'!?,"}
_LATEX |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
}


@dataclass(frozen=True)
class Task:
    """The runs on one data set, for one risk. A group's runs differ only in their seeds."""

    name: str
    runs: Mapping[str, RunRecord]
    groups: Mapping[str, Sequence[RunRecord]]

    @property
    def risk(self) -> RiskFacts:
        return next(iter(self.runs.values())).risk


def rows_by_k(group: Sequence[RunRecord]) -> list[tuple[AnyRow, ...]]:
    return list(zip(*(certificate.rows for certificate in group), strict=True))


def notes(tasks: Sequence[Task], unfinished: Sequence[str]) -> list[str]:
    """What belongs under the table. A run may have been stopped for its results, so it counts."""
    lines = [f"Left out, since it has no certificate: {name}." for name in unfinished] + [_SPREAD]
    for task in tasks:
        if (tried := len(task.runs) + len(unfinished)) > 1:
            price = _price_of_picking(task.runs, tried)
            lines.append(f"{task.name}: {price}" if len(tasks) > 1 else price)
    runs = [run for task in tasks for run in task.runs.values()]
    lines += dict.fromkeys(f"Warning: {doubt}" for run in runs for doubt in doubts(run))
    return list(map(one_line, lines))


def _price_of_picking(runs: Mapping[str, RunRecord], tried: int) -> str:
    """What the best run guarantees once the choice among so many is paid for."""
    records = runs.values()
    networks = [c for run in records if not run.gibbs_rows for c in run.deployable.candidates]
    # A target's threshold was chosen for its δ, and an outside inequality is never imported.
    if any(network.assessment and network.assessment.rule for network in networks) or any(
        is_outside(row.budget.inequality) for run in records for row in run.gibbs_rows
    ):
        return (
            f"Each bound holds for its own run. To pick the best of these {tried}, fit each with "
            f"a --family_size that is {tried} times as large."
        )
    bound, name, k = min(
        (row.bound, name, row.k)
        for name, run in runs.items()
        for row in cast(RunRecord, reissued(replace(run, family_size=run.family_size * tried))).rows
    )
    lowest = min(run.best.bound for run in records)
    cell = Units(runs[name].risk).cell
    classifier = "the Gibbs classifier" if runs[name].gibbs_rows else "the network"
    return (
        f"Each bound holds for its own run. Picking the best of these {tried} costs a union "
        f"bound, so the lowest, {cell(lowest, is_bound=True)}, is not a guarantee at "
        f"{confidence(runs[name].delta)}. With δ divided by {tried}, the guarantee is "
        f"{cell(bound, is_bound=True)}, for {classifier} of {name} at k = {k:.15g}. "
        "That needs the settings of every run to have been fixed before any result was seen, and "
        "no run to have been left out."
    )


def plot(tasks: Sequence[Task]) -> Figure:
    result = Figure(figsize=(11, 0.3 + 4.2 * len(tasks)), layout="constrained")
    if any(len(group) > 1 for task in tasks for group in task.groups.values()):
        result.suptitle("Mean over seeds and splits, with a bar from the lowest to the highest")
    for task, part in zip(tasks, result.subfigures(len(tasks), squeeze=False)[:, 0], strict=True):
        _plot_task(task, part)
    return result


def _plot_task(task: Task, part: SubFigure) -> None:
    has_distances = any(run.gibbs_rows for run in task.runs.values())
    panels = part.subplots(1, 2 if has_distances else 1, squeeze=False)[0]
    bounds, distances = panels[0], panels[-1]
    limit = task.risk["limit"]
    legend = {}
    for number, (label, group) in enumerate(task.groups.items()):
        ks = [row.k for row in group[0].rows]
        by_k = rows_by_k(group)
        for axes, name, scale, style, suffix in (
            (bounds, "bound", limit, {}, ""),
            (bounds, "test_error", limit, {"ls": ":", "mfc": "none"}, ": on the test set"),
            (distances, "prior_distance_to_sgd", 1, {}, ""),
        ):
            if all(getattr(run.rows[0], name) is not None for run in group):
                values = [[scale * getattr(row, name) for row in rows] for rows in by_k]
                style |= {"color": f"C{number}", "marker": "osD^v"[number % 5]}
                (legend[label + suffix],) = axes.plot(ks, list(map(mean, values)), **style)
                axes.vlines(ks, list(map(min, values)), list(map(max, values)), style["color"])
    all_ks = [row.k for run in task.runs.values() for row in run.rows]
    figures.style(bounds, f"bound on the {Units(task.risk).axis}", all_ks)
    if has_distances:
        figures.style(distances, "distance from the prior to SGD", all_ks)
    bounds.set_title(task.name, loc="left", parse_math=False)
    drawn = part.legend(
        list(legend.values()), list(legend), loc="outside lower center", ncols=2, frameon=False
    )
    for entry in drawn.get_texts():
        entry.set_parse_math(False)


@dataclass(frozen=True)
class Line:
    """One group's rows at one k."""

    task: Task
    label: str
    rows: Sequence[AnyRow]

    @property
    def bounds(self) -> list[float]:
        return [row.bound for row in self.rows]

    @property
    def shares(self) -> dict[str, float | None]:
        """Of the risk's limit."""
        tests = [row.test_error for row in self.rows if row.test_error is not None]
        return {
            "mean bound": mean(self.bounds),
            "lowest": min(self.bounds),
            "highest": max(self.bounds),
            "sd": stdev(self.bounds) if len(self.rows) > 1 else None,
            "hold-out bound": mean(row.holdout_bound for row in self.rows),
            "test error": mean(tests) if tests else None,
        }

    def mean(self, name: str) -> float | None:
        values = [getattr(row, name) for row in self.rows]
        return None if None in values else mean(values)

    @property
    def cells(self) -> dict[str, str]:
        """As they are printed."""
        cell = Units(self.task.risk).cell
        found = self._names
        for name, share in self.shares.items():
            is_bound = name not in ("sd", "test error")
            found[name] = "–" if share is None else one_line(cell(share, is_bound))
        distance = self.mean("prior_distance_to_sgd")
        return found | {"prior to SGD": "–" if distance is None else f"{distance:.2f}"}

    @property
    def numbers(self) -> dict[str, object]:
        """In the label's units, and not rounded."""
        risk = self.task.risk
        return {
            **{name: as_cell(text) for name, text in self._names.items()},
            **{name: share and share * risk["limit"] for name, share in self.shares.items()},
            "prior to SGD": self.mean("prior_distance_to_sgd"),
            "KL": self.mean("kl"),
            "risk": as_cell(risk["kind"]),
        }

    @property
    def _names(self) -> dict[str, str]:
        return {
            "data": one_line(self.task.name),
            "runs": one_line(self.label),
            "seeds": str(len(self.rows)),
            "k": f"{self.rows[0].k:.15g}",
        }


def _lines(tasks: Sequence[Task]) -> list[Line]:
    return [
        Line(task, label, rows)
        for task in tasks
        for label, group in task.groups.items()
        for rows in rows_by_k(group)
    ]


def plain(tasks: Sequence[Task]) -> tuple[list[str], list[list[str]]]:
    """The table for the terminal and for Markdown. A single data set needs no column."""
    lines = [line.cells for line in _lines(tasks)]
    headers = [name for name in lines[0] if name != "data" or len(tasks) > 1]
    return headers, [[cells[name] for name in headers] for cells in lines]


def as_csv(tasks: Sequence[Task]) -> str:
    lines = [line.numbers for line in _lines(tasks)]
    file = io.StringIO()
    writer = csv.DictWriter(file, list(lines[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return file.getvalue()


def as_latex(tasks: Sequence[Task], delta: float) -> str:
    """A table that needs no LaTeX package. Only the first line of a group names it."""
    body = []
    previous = None
    for line in _lines(tasks):
        cells = {name: latex_text(text).replace("–", "--") for name, text in line.cells.items()}
        group = [cells["data"], cells["runs"], cells["seeds"]]
        if group != previous:
            body.append(r"\hline")
        bound = cells["mean bound"]
        if len(line.rows) > 1:
            bound += rf" $\pm$ {cells['sd']}"
        shown = [
            *(["", "", ""] if group == previous else group),
            cells["k"],
            f"{line.mean('kl'):.1f}",
            bound,
            cells["hold-out bound"],
            cells["test error"],
        ]
        body.append(" & ".join(shown) + r" \\")
        previous = group
    probability = latex_text(confidence(delta))
    lines = [
        r"\begin{table}",
        r"\centering\small",
        r"\begin{tabular}{llrrrrrr}",
        r"\hline",
        r"Data & Runs & Seeds & $k$ & KL & Bound & Hold-out & Test error \\",
        *body,
        r"\hline",
        r"\end{tabular}",
        rf"\caption{{Each run's bounds hold with probability {probability}. {_SPREAD}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def latex_text(text: str) -> str:
    """Braces keep a bracket from being an argument, and neighbours from forming a ligature."""
    return re.sub(f"[{re.escape(''.join(_LATEX))}]", lambda match: _LATEX[match[0]], text)
