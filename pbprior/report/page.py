"""The one-page report, for a reader who does not know PAC-Bayes. It is one HTML file."""

import base64
import io
from collections.abc import Sequence
from html import escape

from matplotlib.figure import Figure

from pbprior.bounds.certificate import Certificate
from pbprior.bounds.deployable import Candidate
from pbprior.bounds.network_certificate import NetworkCertificate
from pbprior.report import figure, text

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 66rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { font-size: 1.7rem; margin: 0 0 .6rem; }
h2 { font-size: 1.05rem; margin: 1.1rem 0 .3rem; }
p, ul { margin: .35rem 0; } ul { padding-left: 1.2rem; }
.guarantee { background: #e8f2f9; border-left: 4px solid #0072b2; padding: .7rem 1rem; }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(20rem, 1fr)); gap: 0 2.5rem; }
table { border-collapse: collapse; font-size: .87rem; margin: .4rem 0; overflow-wrap: normal; }
th, td { padding: .15rem .5rem; text-align: right; border-bottom: 1px solid #d8dde3; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
img { max-width: 100%; } code { font-size: .87rem; background: #f1f3f5; padding: 0 .2rem; }
@media print { body { font-size: 10.5px; margin: 0; } main { grid-template-columns: 1fr 1fr; }
               table, code { font-size: 9.5px; } }
"""

_HOW = (
    "A first guess at the network, the prior, was trained on a fraction k of the examples. Errors "
    "were counted on the other examples, the bound set. The bound adds a margin for luck, and one "
    "for anything that was learned from the bound set."
)
_WHAT = {
    "drawn": "One network, drawn once at random from those that training produced.",
    "prior": "The prior's network. It never saw the examples on which its errors were counted.",
    "sgd": "The network that SGD produced from all the examples.",
    "own": "A network that was trained outside pbprior.",
}


def for_run(certificate: Certificate, plot: Figure) -> str:
    covered = (
        "The <b>Gibbs classifier</b>: for each prediction it draws new weights at random around "
        "the trained ones. The guarantee does not cover the network at the centre of those draws, "
        "nor any one draw."
    )
    rows = [text.cells(row) for row in certificate.rows]
    results = _image(plot) + text.html_table(text.HEADERS, rows)
    results += _paragraphs(escape(text.HOLDOUT_NOTE))
    if deployable := certificate.deployable:
        results += "<h2>Networks that you can deploy</h2>"
        results += _paragraphs(escape(text.deployable_note(deployable)))
        results += _candidates([deployable.best("drawn"), deployable.best("prior")])
    check = (
        "<code>pbprior verify FOLDER</code> redoes the arithmetic of <code>certificate.json</code> "
        "and checks the weights. With the data, <code>pbprior validate --run_dir FOLDER</code> "
        "also counts the errors again."
    )
    return _page(certificate, text.guarantee(certificate), [covered], results, check)


def for_network(certificate: NetworkCertificate) -> str:
    covered = [
        f"A <b>{certificate.classifier}</b>. {_WHAT[certificate.origin]} Its weights are in "
        "<code>model.safetensors</code>. The guarantee ends if they, their precision or the "
        "preprocessing change. Predict in eval mode and float32. On a GPU, set "
        "<code>torch.backends.cudnn.allow_tf32 = False</code>.",
        *map(escape, text.network_evidence(certificate)),
    ]
    results = _image(figure.network_bounds(certificate)) + _candidates(certificate.candidates)
    check = (
        "<code>pbprior verify FOLDER</code> redoes the arithmetic and checks the weights. "
        "The SHA-256 of <code>model.safetensors</code> must be "
        f"<code>{escape(certificate.weights_sha256)}</code>."
    )
    return _page(certificate, text.network_guarantee(certificate), covered, results, check)


def _page(
    certificate: Certificate | NetworkCertificate,
    guarantee: str,
    covered: Sequence[str],
    results: str,
    check: str,
) -> str:
    title = f"Wrong at most {text.percent(certificate.bound)} of the time"
    classes = certificate.data["classes"]
    listed = ", ".join(classes[:30]) + (f" and {len(classes) - 30} more" if classes[30:] else "")
    assumptions = [
        "New examples come from the same source as the training data, which does not drift.",
        "The examples are independent: no groups, near-copies or time series.",
        "The settings were not chosen by trying several on this data and keeping the best.",
        *(line[0].upper() + line[1:] for line in certificate.assumptions),
    ]
    spent = [[entry.what, f"{100 * entry.delta:.4g}%"] for entry in certificate.ledger]
    ledger = text.html_table(("What could be unlucky", "chance, at most"), spent)
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{_STYLE}</style></head><body>
<h1>{title}</h1>
<p class="guarantee">{escape(guarantee)}</p>
{"".join(f"<p><b>Warning.</b> {escape(line)}</p>" for line in certificate.warnings)}
<main><section>
<h2>What it covers</h2>{_paragraphs(*covered, f"Its classes are {escape(listed)}.")}
<h2>What it assumes</h2><ul>{"".join(f"<li>{escape(line)}</li>" for line in assumptions)}</ul>
<p>It is an average over all examples. One class or group may fare worse.</p>
<h2>The chance that it is false</h2>
<p>A sample can be misleading. That risk, {100 * certificate.delta:.4g}% in all and written δ, was
divided in advance. {text.SEPARATE_DELTAS}</p>{ledger}
</section><section>
<h2>How it was found</h2><p>{_HOW}</p>{results}
<h2>How to check it</h2><p>{check}</p>
</section></main>
</body></html>
"""


def _paragraphs(*markup: str) -> str:
    return "".join(f"<p>{paragraph}</p>" for paragraph in markup)


def _candidates(candidates: Sequence[Candidate]) -> str:
    rows = [
        [
            f"{candidate.origin} network",
            f"{candidate.k:.15g}",
            f"{candidate.errors:,} of {candidate.n:,}",
            text.percent(candidate.bound),
        ]
        for candidate in candidates
    ]
    return text.html_table(("", "k", "errors", "bound"), rows)


def _image(plot: Figure) -> str:
    file = io.BytesIO()
    plot.savefig(file, format="png", dpi=130, metadata={"Software": None})
    content = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="Bounds and error rates against k" src="data:image/png;base64,{content}">'
