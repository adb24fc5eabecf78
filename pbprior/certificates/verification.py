"""Checks a stored certificate without the data. It never imports what a file names."""

from pathlib import Path

from pbprior.base.files import CERTIFICATE
from pbprior.certificates import arithmetic, weights
from pbprior.certificates.conditions import promise
from pbprior.certificates.findings import Findings
from pbprior.certificates.reading import parse
from pbprior.errors import PBPriorError, require

_LARGEST_FILE = 64 * 2**20


def verify(path: Path, missing_ok: bool = False) -> Findings:
    """`path` is a certificate, or its folder. Raises PBPriorError, listing every fault."""
    file = path / CERTIFICATE if path.is_dir() else path
    require(file.is_file(), f"{file} does not exist. Give a certificate.json, or its folder.")
    require(file.stat().st_size <= _LARGEST_FILE, f"{file} is too large to be a certificate.")
    findings = verify_json(file.read_bytes(), str(file))
    try:
        weights.check(file.parent, findings, required=path.is_dir(), missing_ok=missing_ok)
    except (PBPriorError, ArithmeticError) as error:
        findings.faults.append(str(error))
    findings.require_none(str(file))
    return findings


def verify_json(content: str | bytes, name: str = "The certificate") -> Findings:
    findings = Findings(parse(content, name))
    try:
        arithmetic.check(findings)
    except (PBPriorError, ArithmeticError) as error:
        findings.faults.append(str(error))
    findings.require_none(name)
    return findings


def require_promise(
    findings: Findings, max_error: float | None, min_recall: float | None, max_delta: float | None
) -> None:
    """A gate for the classifier that a valid certificate leads with."""
    limits = [limit for limit in (max_error, min_recall, max_delta) if limit is not None]
    require(all(0 <= limit <= 1 for limit in limits), "Give each limit as a share, such as 0.02.")
    leading, faults = promise(findings.certificate), []
    if limits and findings.unchecked and leading.origin == "Gibbs":
        faults.append("its bound could not be checked")
    if max_delta is not None and findings.certificate.delta > max_delta:
        faults.append(f"its δ is {findings.certificate.delta:g}, above {max_delta:g}")
    one_against_rest = leading.assessment and leading.assessment.positive is not None
    if max_error is not None and one_against_rest and len(findings.certificate.data["classes"]) > 2:
        faults.append("it tells one class from the rest, and claims no error over all the classes")
    if max_error is not None and leading.bound > max_error:
        faults.append(f"its bound on the error is {leading.bound:.6g}, above {max_error:g}")
    if min_recall is not None:
        recalls = [claim for claim in leading.claims if claim["rate"] == "recall"]
        weakest = min(recalls, key=lambda claim: claim["at_least"], default=None)
        if weakest is None:
            faults.append("it claims no recall")
        elif weakest["at_least"] < min_recall:
            faults.append(
                f"it proves a recall of {weakest['at_least']:.6g} for {weakest['class']!r}, "
                f"below {min_recall:g}"
            )
    require(not faults, f"The certificate is valid, and promises too little: {'; '.join(faults)}.")
