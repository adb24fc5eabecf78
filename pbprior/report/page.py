"""The one-page report, for a reader who does not know PAC-Bayes. It is one HTML file."""

import base64
import io

from matplotlib.figure import Figure

from pbprior.certificates.records import Record, RunRecord
from pbprior.report.templating import render


def report(certificate: Record, plot: Figure) -> bytes:
    file = io.BytesIO()
    plot.savefig(file, format="png", dpi=130, metadata={"Software": None})
    name = "run.html" if isinstance(certificate, RunRecord) else "export.html"
    return render(
        name, certificate=certificate, png=base64.b64encode(file.getvalue()).decode()
    ).encode()
