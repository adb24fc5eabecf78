"""The table of a comparison, for the terminal and Markdown, as CSV and as LaTeX."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, stdev

from pbprior.base.errors import as_cell, one_line
from pbprior.certificate.records import Row
from pbprior.report.comparison import Task, rows_by_k
from pbprior.report.numbers import confidence
from pbprior.report.units import Units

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
