"""report.html, for a reader who does not know PAC-Bayes, and a certificate in a notebook.

The templates escape every value, so users' text stays text. Matplotlib is slow to import, so it
is imported only for a page that has a figure.
"""

from datetime import date
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pbprior.certificate.issuing import promise
from pbprior.certificate.records import EvaluationRecord, ExportRecord, Record, RunRecord
from pbprior.report import numbers, sentences, tables, text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TEMPLATES = Environment(
    loader=PackageLoader("pbprior.report"), autoescape=True, undefined=StrictUndefined
)
_TEMPLATES.globals |= {"numbers": numbers, "sentences": sentences, "tables": tables}
_TEMPLATES.filters |= {"capitalised": sentences.capitalised, "thousands": "{:,}".format}


def report(
    certificate: RunRecord | ExportRecord,
    plot: "Figure | None",
    preprocessing: dict[str, Any],
    outline: dict[str, Any],
) -> bytes:
    """The page of a run or an export. `plot` shows the run's bounds, and `outline` the network."""
    curves = None
    if plot:
        from pbprior.report import figures

        curves = figures.as_base64(plot)
    return _page(
        "run.html" if isinstance(certificate, RunRecord) else "export.html",
        certificate,
        curves=curves,
        run=certificate if isinstance(certificate, RunRecord) else certificate.run,
        preprocessing=preprocessing,
        outline=outline,
    )


def evaluation_report(certificate: EvaluationRecord) -> bytes:
    return _page("evaluation.html", certificate)


def notebook(certificate: RunRecord) -> str:
    template = _TEMPLATES.get_template("notebook.html")
    return template.render(certificate=certificate, notes=text.run_notes(certificate))


def _page(template: str, certificate: Record, **values: Any) -> bytes:
    html = _TEMPLATES.get_template(template).render(
        certificate=certificate,
        assessment=promise(certificate).assessment,
        units=numbers.Units(certificate.risk),
        leads_with_gibbs=isinstance(certificate, RunRecord) and certificate.headline == "gibbs",
        pictures=_pictures(certificate),
        today=date.today().isoformat(),
        **values,
    )
    return html.encode()


def _pictures(certificate: Record) -> dict[str, str]:
    """The figures of the leading classifier's claims in base 64, by their descriptions."""
    assessment = promise(certificate).assessment
    if assessment is None:
        return {}
    has_points = bool(assessment.summary and assessment.summary["points"])
    if not (has_points or assessment.subgroups or assessment.curve):
        return {}
    from pbprior.report import figures

    drawn = {}
    if has_points:
        label = certificate.data["label"] or "label"
        drawn["The labels against the predictions"] = figures.predictions(assessment, label)
    if assessment.curve:
        curves = figures.curves(assessment, certificate.data["classes"])
        drawn["The ROC curve"], drawn["The precision-recall curve"] = curves
    if assessment.subgroups:
        units = numbers.Units(certificate.risk)
        drawn["Each subgroup's bound"] = figures.subgroup_bounds(assessment, units)
    return {description: figures.as_base64(figure) for description, figure in drawn.items()}
