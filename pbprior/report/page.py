"""The report, for a reader who does not know PAC-Bayes. It is one HTML file."""

from typing import Any

from matplotlib.figure import Figure

from pbprior.certificate.records import Record, RunRecord
from pbprior.report import inventory
from pbprior.report.figure import as_base64
from pbprior.report.templating import render


def report(
    certificate: Record, plot: Figure, preprocessing: dict[str, Any], outline: dict[str, Any]
) -> bytes:
    name = "run.html" if isinstance(certificate, RunRecord) else "export.html"
    parts = {"inventory": inventory, "preprocessing": preprocessing, "outline": outline}
    return render(name, certificate=certificate, png=as_base64(plot), **parts).encode()
