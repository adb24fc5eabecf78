"""The figures: a run's bounds against k, and the pictures of one classifier's claims."""

import base64
import io
import re
import textwrap
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font
from matplotlib.text import Text
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from pbprior.base.files import write_whole
from pbprior.bounds.claims import Assessment, Claim, focus_of
from pbprior.bounds.rates import ERROR, RISK, false_alarms, missed
from pbprior.bounds.tally import tally_name
from pbprior.certificate.records import ExportRecord, RunRecord
from pbprior.report.numbers import Units, claimed_percent, confidence

K_LABEL = "k, the fraction of the data that the prior sees"
BLUE = "#0072B2"
ORANGE = "#D55E00"
GREEN = "#009E73"
GREY = "#999999"


def bound_versus_k(certificate: RunRecord) -> Figure:
    """The paper's Figure 1."""
    rows = certificate.rows
    ks = [row.k for row in rows]
    units = Units(certificate.risk)
    limit = certificate.risk["limit"]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    whose = "Gibbs " if certificate.gibbs_rows else ""
    curves = [
        ("bound", "o-", BLUE, "PAC-Bayes bound" if whose else "bound"),
        ("test_error", "s-", ORANGE, f"{whose}{units.noun} on the test set"),
        ("empirical_risk", "x:", GREEN, f"{whose}{units.noun} on the bound set"),
    ]
    if certificate.gibbs_rows:
        curves.insert(
            1, ("holdout_bound", "^--", GREY, "hold-out bound of the prior's mean (own δ)")
        )
    for name, line, colour, label in curves:
        if getattr(rows[0], name) is not None:
            axes.plot(ks, [limit * getattr(r, name) for r in rows], line, color=colour, label=label)
    axes.annotate(
        units.cell(certificate.best.bound, is_bound=True),
        (certificate.best.k, limit * certificate.best.bound),
        xytext=(0, 9),
        textcoords="offset points",
        ha="center",
        color=BLUE,
        weight="bold",
        parse_math=False,
    )
    title = certificate.data["name"] + (f", {certificate.prior} prior" if whose else "")
    title += f": bounds at {confidence(certificate.delta)} confidence"
    # Matplotlib's own wrapping reads "$" as mathematics, whatever parse_math says.
    axes.set_title(textwrap.fill(title, 70), parse_math=False)
    style(axes, units.axis, ks)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def network_bounds(certificate: ExportRecord) -> Figure:
    """The exported network's bound, among those of the run's single networks."""
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    limit = certificate.risk["limit"]
    for origin, marker, colour in (("drawn", "o", BLUE), ("prior", "^", GREY)):
        found = [c for c in certificate.candidates if c.origin == origin]
        if not found:
            continue
        label = f"{origin} network"
        ks = [c.k for c in found]
        bounds = [limit * c.bound for c in found]
        seen = [limit * c.mean_loss for c in found]
        axes.plot(ks, bounds, f"{marker}-", color=colour, label=f"{label}: bound")
        axes.plot(ks, seen, f"{marker}:", color=colour, mfc="none", label=f"{label}: measured")
    bound = certificate.bound
    axes.plot(certificate.k, bound, "*", ms=15, color=ORANGE, label="this network: bound")
    style(axes, Units(certificate.risk).axis, ks)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def predictions(found: Assessment, label: str) -> Figure:
    """A regression's labels against its predictions, with their intervals if it has a rule."""
    assert found.summary is not None
    labels, predicted, widths = np.array(found.summary["points"]).T
    figure = Figure(figsize=(5.6, 4.2), layout="constrained")
    axes = figure.subplots()
    inside = np.ones(len(labels), dtype=bool)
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
    if found.positive is None or (found.rule and found.rule.aims_at):
        claimed, rate, axis = units.risk["kind"], ERROR if units.is_error else RISK, units.axis
    else:
        claimed, rate, axis = "false_alarms", false_alarms(found.positive), "false alarms"
    bounds = [claim["at_most"] for claim in found.claims if claim["rate"] == claimed]
    names = [name if len(name) < 26 else f"{name[:24]}…" for name in ("all", *found.subgroups)]
    figure = Figure(figsize=(5.6, max(3, 1.5 + 0.28 * len(names))), layout="constrained")
    axes = figure.subplots()
    places = -np.arange(len(names))
    bars = axes.barh(places, bounds, color=[GREY] + [BLUE] * (len(names) - 1), alpha=0.6)
    axes.bar_label(bars, list(map(units.at_most, bounds)), padding=3, parse_math=False)
    tallies = [found.tallies.get(tally_name(rate.name, place)) for place in range(len(names))]
    seen = [t.mean * units.risk["limit"] if t and t.n else np.nan for t in tallies]
    dots = axes.plot(seen, places, "o", ms=4, color="black")
    axes.set_yticks(places, names, parse_math=False)
    axes.set_xlabel(axis, parse_math=False)
    axes.set_xlim(0, 1.2 * max(bounds) or 1)
    axes.spines[["top", "right"]].set_visible(False)
    legend = ["proved at most", "on the checked examples"]
    figure.legend([bars[-1], *dots], legend, loc="outside lower center", ncols=2, frameon=False)
    return figure


def curves(found: Assessment, classes: list[str]) -> tuple[Figure, Figure]:
    """The ROC and the precision-recall curve, with the classifier's own point and its bounds."""
    focus = focus_of(found.wanted)
    positive = focus.positive if focus else found.positive
    assert positive is not None
    overall = [claim for claim in found.claims if claim["where"] is None]
    proved = {claim["rate"]: claim for claim in overall if claim["class"] == classes[positive]}
    if "false_alarms" not in proved and len(classes) == 2:  # They are the other class's misses.
        for other in (c for c in overall if c["rate"] == "recall" and c is not proved["recall"]):
            proved["false_alarms"] = other | {"at_most": 1 - other["at_least"]}

    # The first point is the classifier's own.
    misses, flags = (found.outcomes.tally(rate(positive)) for rate in (missed, false_alarms))
    alarms, recall = np.array([(flags.mean, 1 - misses.mean), *found.curve]).T
    share = (focus and focus.prevalence) or misses.n / found.rows
    with np.errstate(invalid="ignore"):  # Where nothing is flagged, there is no precision.
        precision = share * recall / (share * recall + (1 - share) * alarms)

    name = classes[positive] if len(classes[positive]) < 17 else f"{classes[positive][:15]}…"
    auc = f": AUC ≥ {claimed_percent(proved['auc'])}" if "auc" in proved else ""
    roc = {"false_alarms": np.insert(alarms, 1, 0), "recall": np.insert(recall, 1, 0)}
    return (
        _curve(f"ROC of the class {name}{auc}", roc, proved),
        _curve(
            f"The class {name}, at a prevalence of {100 * share:.3g}%",
            {"recall": recall, "precision": precision},
            proved,
        ),
    )


def _curve(title: str, rates: dict[str, np.ndarray], proved: dict[str, Claim]) -> Figure:
    """`rates` has the two axes. The box holds what the claims allow for the classifier's point."""
    figure = Figure(figsize=(5, 4.4), layout="constrained")
    axes = figure.subplots()
    x, y = rates.values()
    axes.plot(x[1:], y[1:], color=GREY, label="measured at each threshold")
    axes.plot(
        x[0],
        y[0],
        "o",
        color="black",
        ms=5,
        clip_on=False,
        label="measured for the certified answers",
    )
    spans, words = [], []
    for rate in rates:
        claim = proved.get(rate)
        if claim is None:
            spans.append((0.0, 1.0))
            continue
        is_upper = "at_most" in claim
        spans.append((0.0, claim["at_most"]) if is_upper else (claim["at_least"], 1.0))
        words.append(
            f"{rate.replace('_', ' ')} {'≤' if is_upper else '≥'} {claimed_percent(claim)}"
        )
    if words:
        label = f"proved: {', '.join(words)}"
        axes.fill_between(spans[0], *spans[1], color=BLUE, alpha=0.25, label=label)
    x_label, y_label = (rate.replace("_", " ") for rate in rates)
    # Rare false alarms would be a line along the edge.
    axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, min(1, 20 * spans[0][1])), ylim=(0, 1.01))
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", frameon=False)
    return figure


def style(axes: Axes, label: str, ks: list[float]) -> None:
    """A log scale if the values span a decade, and otherwise a linear one from 0."""
    lowest, highest = axes.dataLim.intervaly
    if 0 < 10 * lowest < highest:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.15 * highest or 1)
    axes.set(xlabel=K_LABEL, xlim=(-0.04, max(0.8, max(ks) + 0.06)))
    axes.set_ylabel(label, parse_math=False)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def save(figure: Figure, stem: Path) -> None:
    for suffix in (".png", ".pdf"):
        write_whole(stem.with_suffix(suffix), _rendered(figure, format=suffix[1:], dpi=150))


def as_base64(figure: Figure) -> str:
    """SVG whose text stays text, so the browser draws any script. An <img> runs no code."""
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "pbprior"}):
        svg = _rendered(figure, format="svg", metadata={"Creator": None, "Date": None}).decode()
    allowed_in_xml = re.sub(r"[\0-\x08\x0b-\x1f\ufffe\uffff]", "\ufffd", svg)
    return base64.b64encode(allowed_in_xml.encode()).decode()


def _rendered(figure: Figure, **options: Any) -> bytes:
    for text in figure.findobj(Text):
        _add_fonts(text)
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, **options)
    return file.getvalue()


def _add_fonts(text: Text) -> None:
    """Installed fonts for the letters that Matplotlib's own lacks."""
    own = get_font(findfont(text.get_fontproperties()))
    lacking = {c for c in text.get_text() if c.isprintable() and not own.get_char_index(ord(c))}
    for font in fontManager.ttflist if lacking else ():
        # Last Resort has a box for every letter.
        if font.weight == 400 and "Last Resort" not in font.name and Path(font.fname).exists():
            found = {c for c in lacking if get_font(font.fname).get_char_index(ord(c))}
            if found and font.name not in text.get_fontfamily():
                text.set_fontfamily([*text.get_fontfamily(), font.name])
            lacking -= found
