"""Several runs side by side: the price of picking the best, and the figure."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import mean, stdev
from typing import Any

from matplotlib.figure import Figure, SubFigure

from pbprior.base.errors import as_cell, one_line
from pbprior.base.plugins import is_outside
from pbprior.bounds.fields import RiskFacts
from pbprior.bounds.ledger import Bounder
from pbprior.bounds.monte_carlo import risk_upper_bound
from pbprior.certificate.records import Row, RunRecord
from pbprior.report import figures, text
from pbprior.report.numbers import Units, confidence


@dataclass(frozen=True)
class Task:
    """The runs on one data set, for one risk. A group's runs differ only in their seeds."""

    name: str
    runs: Mapping[str, RunRecord]
    groups: Mapping[str, Sequence[RunRecord]]

    @property
    def risk(self) -> RiskFacts:
        return next(iter(self.runs.values())).risk


def rows_by_k(group: Sequence[RunRecord]) -> list[tuple[Row, ...]]:
    return list(zip(*(certificate.rows for certificate in group), strict=True))


def bound_as_one_of(row: Row, runs: int) -> float:
    """The bound when this row's run is picked from several, which then share one δ."""
    budget = replace(row.budget, pac_bayes_delta=row.budget.pac_bayes_delta / runs)
    risk_upper = risk_upper_bound(row.counts, row.estimator, budget.monte_carlo_delta / runs)
    return Bounder.of(budget).bound(risk_upper, row.kl, row.prior_variance)[0]


def price_of_picking(runs: Mapping[str, RunRecord]) -> str:
    """What the best run guarantees once the choice between runs is paid for."""
    if any(is_outside(certificate.best.budget.inequality) for certificate in runs.values()):
        return (
            f"Each bound holds for its own run. Picking the best needs δ divided by {len(runs)}, "
            "which cannot be computed here for an inequality from outside pbprior."
        )
    paid, name, k = min(
        (bound_as_one_of(row, len(runs)), name, row.k)
        for name, certificate in runs.items()
        for row in certificate.rows
    )
    lowest = min(certificate.best.bound for certificate in runs.values())
    cell = Units(runs[name].risk).cell
    delta = max(certificate.delta for certificate in runs.values())
    return (
        f"Each bound holds for its own run. Picking the best of these {len(runs)} costs a union "
        f"bound, so the lowest, {cell(lowest, is_bound=True)}, is not a guarantee at "
        f"{text.confidence(delta)}. With δ divided by {len(runs)}, the guarantee is "
        f"{cell(paid, is_bound=True)}, for the Gibbs classifier of {name} at k = {k:.15g}. "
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
    bounds, distances = part.subplots(1, 2)
    limit, legend = task.risk["limit"], {}
    for number, (label, group) in enumerate(task.groups.items()):
        ks, by_k = [row.k for row in group[0].rows], rows_by_k(group)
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
    figures.style(distances, "distance from the prior to SGD", all_ks)
    bounds.set_title(task.name, loc="left", parse_math=False)
    terms: dict[str, Any] = {"loc": "outside lower center", "ncols": 2, "frameon": False}
    for shown in part.legend(list(legend.values()), list(legend), **terms).get_texts():
        shown.set_parse_math(False)


SPREAD = (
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
class Line:
    """One group's rows at one k."""

    task: Task
    label: str
    rows: Sequence[Row]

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

    def mean(self, name: str) -> float:
        return mean(getattr(row, name) for row in self.rows)

    @property
    def cells(self) -> dict[str, str]:
        cell, found = Units(self.task.risk).cell, self._names
        for name, share in self.shares.items():
            is_bound = name not in ("sd", "test error")
            found[name] = "–" if share is None else one_line(cell(share, is_bound))
        return found | {"prior to SGD": f"{self.mean('prior_distance_to_sgd'):.2f}"}

    @property
    def numbers(self) -> dict[str, object]:
        """In the label's units, and not rounded."""
        risk = self.task.risk
        return (
            {name: as_cell(text) for name, text in self._names.items()}
            | {n: s if s is None else s * risk["limit"] for n, s in self.shares.items()}
            | {"prior to SGD": self.mean("prior_distance_to_sgd"), "KL": self.mean("kl")}
            | {"risk": as_cell(risk["kind"])}
        )

    @property
    def _names(self) -> dict[str, str]:
        found = {"data": one_line(self.task.name), "runs": one_line(self.label)}
        return found | {"seeds": str(len(self.rows)), "k": f"{self.rows[0].k:.15g}"}


def lines_of(tasks: Sequence[Task]) -> list[Line]:
    groups = ((task, *pair) for task in tasks for pair in task.groups.items())
    return [Line(task, label, rows) for task, label, runs in groups for rows in rows_by_k(runs)]


def plain(tasks: Sequence[Task]) -> tuple[list[str], list[list[str]]]:
    """A single data set needs no column."""
    found, first = [line.cells for line in lines_of(tasks)], int(len(tasks) == 1)
    return list(found[0])[first:], [list(cells.values())[first:] for cells in found]


def as_csv(tasks: Sequence[Task]) -> str:
    found, file = [line.numbers for line in lines_of(tasks)], io.StringIO()
    writer = csv.DictWriter(file, list(found[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(found)
    return file.getvalue()


def as_latex(tasks: Sequence[Task], delta: float) -> str:
    """It needs no package."""
    body: list[str] = []
    previous = None
    for line in lines_of(tasks):
        cells = {name: latex_text(text).replace("–", "--") for name, text in line.cells.items()}
        names = {name: cells[name] for name in ("data", "runs", "seeds")}
        bound = cells["mean bound"] + (rf" $\pm$ {cells['sd']}" if len(line.rows) > 1 else "")
        shown = [""] * 3 if names == previous else list(names.values())
        shown += [cells["k"], f"{line.mean('kl'):.1f}", bound, cells["hold-out bound"]]
        body += [r"\hline"] * (names != previous) + [
            " & ".join([*shown, cells["test error"]]) + r" \\"
        ]
        previous = names
    caption = f"Each run's Gibbs bounds hold with probability {confidence(delta)}. {SPREAD}"
    head = r"Data & Runs & Seeds & $k$ & KL & Bound & Hold-out & Test error \\"
    opening = [r"\begin{table}", r"\centering\small", r"\begin{tabular}{llrrrrrr}", r"\hline", head]
    closing = [r"\hline", r"\end{tabular}", rf"\caption{{{caption.replace('%', _LATEX['%'])}}}"]
    return "\n".join([*opening, *body, *closing, r"\end{table}", ""])


def latex_text(text: str) -> str:
    """Braces keep a bracket from being an argument, and neighbours from forming a ligature."""
    return re.sub(f"[{re.escape(''.join(_LATEX))}]", lambda match: _LATEX[match[0]], text)
