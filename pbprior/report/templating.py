"""Renders the pages in templates/. Every value is escaped, so users' text stays text."""

from datetime import date
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pbprior.report import text

_TEMPLATES = Environment(
    loader=PackageLoader("pbprior.report"), autoescape=True, undefined=StrictUndefined
)


def render(name: str, **values: Any) -> str:
    return _TEMPLATES.get_template(name).render(text=text, today=date.today().isoformat(), **values)
