"""Renders the pages in templates/. Every value is escaped, so users' text stays text."""

from datetime import date
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pbprior.certificate.issuing import promise
from pbprior.certificate.records import Record
from pbprior.report import text

_TEMPLATES = Environment(
    loader=PackageLoader("pbprior.report"), autoescape=True, undefined=StrictUndefined
)


def _pictures(certificate: Record) -> list[dict[str, str]]:
    found = promise(certificate).assessment
    if not (found and (found.subgroups or certificate.risk["labels"] == "number")):
        return []
    from pbprior.report import claim_figures  # Matplotlib is slow to import.

    return claim_figures.pictures(certificate, found)


def render(name: str, **values: Any) -> str:
    values |= {"text": text, "pictures": _pictures, "today": date.today().isoformat()}
    return _TEMPLATES.get_template(name).render(**values)
