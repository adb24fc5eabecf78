"""Several runs side by side: the price of picking the best, and the figure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import mean
from typing import Any

from matplotlib.figure import Figure, SubFigure

from pbprior.base.plugins import is_outside
from pbprior.bounds.ledger import Bounder
from pbprior.bounds.losses import RiskFacts
from pbprior.bounds.monte_carlo import risk_upper_bound
from pbprior.certificate.records import Row, RunRecord
from pbprior.report import figure, text
from pbprior.report.units import Units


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
    figure.style(bounds, f"bound on the {Units(task.risk).axis}", all_ks)
    figure.style(distances, "distance from the prior to SGD", all_ks)
    bounds.set_title(task.name, loc="left", parse_math=False)
    terms: dict[str, Any] = {"loc": "outside lower center", "ncols": 2, "frameon": False}
    for shown in part.legend(list(legend.values()), list(legend), **terms).get_texts():
        shown.set_parse_math(False)
