"""Pictures of one classifier's claims: each subgroup's bound, and a regression's predictions."""

import textwrap

import numpy as np
from matplotlib.figure import Figure

from pbprior.bounds.assessment import Assessment
from pbprior.bounds.rates import ERROR, RISK
from pbprior.bounds.sample import tally_name
from pbprior.certificate.records import Record
from pbprior.report.figure import BLUE, GREY, ORANGE, as_base64
from pbprior.report.units import Units


def pictures(certificate: Record, found: Assessment) -> list[dict[str, str]]:
    units, figures = Units(certificate.risk), {}
    if found.summary and found.summary["points"]:
        label = str(certificate.data["label"] or "label")
        figures["The labels against the predictions"] = predictions(found, label)
    if found.subgroups:
        figures["Each subgroup's bound"] = subgroup_bounds(found, units)
    return [{"alt": alt, "png": as_base64(figure)} for alt, figure in figures.items()]


def predictions(found: Assessment, label: str) -> Figure:
    assert found.summary is not None
    labels, predicted, widths = np.array(found.summary["points"]).T
    figure = Figure(figsize=(5.6, 4.2), layout="constrained")
    axes, inside = figure.subplots(), np.ones(len(labels), dtype=bool)
    if found.rule:
        reach = -found.rule.threshold * widths
        inside = abs(labels - predicted) <= reach
        lower, upper = predicted - reach, predicted + reach
        axes.vlines(predicted, lower, upper, color=BLUE, alpha=0.18, lw=2, label="interval")
        axes.plot(predicted[~inside], labels[~inside], "x", ms=5, color=ORANGE, label="outside it")
    axes.plot(predicted[inside], labels[inside], ".", ms=4, color=BLUE, label="example")
    axes.axline((predicted[0], predicted[0]), slope=1, color=GREY, lw=1)
    axes.set(xlabel="prediction", title=f"{len(labels)} of the checked examples")
    axes.set_ylabel(textwrap.shorten(label, 40) or "label", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    return figure


def subgroup_bounds(found: Assessment, units: Units) -> Figure:
    """Each subgroup's risk bound. A recall target shows false alarms, as recalls are equal."""
    rate = "false_alarms" if found.positive is not None else units.risk["kind"]
    tallied = "false alarms" if found.positive is not None else None
    claims = [claim for claim in found.claims if claim["rate"] == rate]
    names = [name if len(name) < 26 else f"{name[:24]}…" for name in ("all", *found.subgroups)]
    figure = Figure(figsize=(5.6, max(3, 1.5 + 0.28 * len(names))), layout="constrained")
    axes, places = figure.subplots(), -np.arange(len(names))
    bounds = [claim["at_most"] for claim in claims]
    bars = axes.barh(places, bounds, color=[GREY] + [BLUE] * (len(names) - 1), alpha=0.6)
    axes.bar_label(bars, list(map(units.at_most, bounds)), padding=3, parse_math=False)
    key = tallied or (ERROR if rate == "error" else RISK).name
    tallies = (found.tallies.get(tally_name(key, place)) for place in range(len(names)))
    seen = [t.mean * units.risk["limit"] if t and t.n else np.nan for t in tallies]
    dots = axes.plot(seen, places, "o", ms=4, color="black")
    axes.set_yticks(places, names, parse_math=False)
    axes.set_xlabel(tallied or units.axis, parse_math=False)
    axes.set_xlim(0, 1.2 * max(bounds) or 1)
    axes.spines[["top", "right"]].set_visible(False)
    legend = ["proved at most", "on the checked examples"]
    figure.legend([bars[-1], *dots], legend, loc="outside lower center", ncols=2, frameon=False)
    return figure
