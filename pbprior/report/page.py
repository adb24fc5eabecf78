"""The report, for a reader who does not know PAC-Bayes. It is one HTML file."""

from datetime import date
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pbprior.certificate.issuing import promise
from pbprior.certificate.records import Record, RunRecord
from pbprior.report import tables, text


def report(
    certificate: Record, plot: Any, preprocessing: dict[str, Any], outline: dict[str, Any]
) -> bytes:
    from pbprior.report.figures import as_base64

    name = "run.html" if isinstance(certificate, RunRecord) else "export.html"
    parts = {"inventory": tables, "preprocessing": preprocessing, "outline": outline}
    return render(name, certificate=certificate, png=as_base64(plot), **parts).encode()


_TEMPLATES = Environment(
    loader=PackageLoader("pbprior.report"), autoescape=True, undefined=StrictUndefined
)


def _pictures(certificate: Record) -> list[dict[str, str]]:
    found = promise(certificate).assessment
    if not (found and (found.subgroups or certificate.risk["labels"] == "number")):
        return []
    from pbprior.report import figures  # Matplotlib is slow to import.

    return figures.pictures(certificate, found)


def render(name: str, **values: Any) -> str:
    values |= {"text": text, "pictures": _pictures, "today": date.today().isoformat()}
    return _TEMPLATES.get_template(name).render(**values)
