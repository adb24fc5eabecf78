"""The paper's Figure 1: the bound and the test error against k."""

import io
import textwrap
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

from pbprior.base.files import write_whole
from pbprior.certificates.records import ExportRecord, RunRecord
from pbprior.report import text
from pbprior.report.numbers import ceiling, confidence

K_LABEL = "k, the fraction of the data that the prior sees"


def bound_versus_k(certificate: RunRecord) -> Figure:
    rows = certificate.rows
    ks = [row.k for row in rows]
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(ks, [r.bound for r in rows], "o-", color="#0072B2", lw=2.2, label="PAC-Bayes bound")
    holdout = [row.holdout_bound for row in rows]
    axes.plot(
        ks, holdout, "^--", color="#999999", label="hold-out bound of the prior's mean (own δ)"
    )
    if rows[0].test_error is not None:
        tests = [row.test_error or 0.0 for row in rows]
        axes.plot(ks, tests, "s-", color="#D55E00", label="Gibbs error on the test set")
    risks = [row.empirical_risk for row in rows]
    axes.plot(ks, risks, "x:", color="#009E73", label="Gibbs error on the bound set")
    axes.annotate(
        str(ceiling(certificate.bound)),
        (certificate.k, certificate.bound),
        xytext=(0, 9),
        textcoords="offset points",
        ha="center",
        color="#0072B2",
        weight="bold",
    )
    title = f"{certificate.data['name']}, {certificate.prior} prior"
    title += f": bounds at {confidence(certificate.delta)} confidence"
    # Matplotlib's own wrapping reads "$" as mathematics, whatever parse_math says.
    axes.set_title(textwrap.fill(title, 70), parse_math=False)
    style(axes, "error rate", ks)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def network_bounds(certificate: ExportRecord) -> Figure:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for origin, marker, colour in (("drawn", "o", "#0072B2"), ("prior", "^", "#999999")):
        found = [c for c in certificate.candidates if c.origin == origin]
        if not found:
            continue
        ks, label = [c.k for c in found], f"{origin} network"
        axes.plot(ks, [c.bound for c in found], f"{marker}-", color=colour, label=f"{label}: bound")
        errors = [c.errors / text.rows_of(c) for c in found]
        axes.plot(ks, errors, f"{marker}:", color=colour, mfc="none", label=f"{label}: error")
    axes.plot(
        certificate.k, certificate.bound, "*", ms=15, color="#D55E00", label="this network: bound"
    )
    style(axes, "error rate", ks)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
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
    axes.set(xlabel=K_LABEL, ylabel=label, xlim=(-0.04, max(0.8, max(ks) + 0.06)))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def save(figure: Figure, stem: Path) -> None:
    for suffix in (".png", ".pdf"):
        file = io.BytesIO()
        figure.savefig(file, format=suffix[1:], dpi=150)
        write_whole(stem.with_suffix(suffix), file.getvalue())
