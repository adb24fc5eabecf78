"""Checks a stored certificate without the data. It never imports what a file names."""

from pathlib import Path

from pbprior.base.errors import PBPriorError, require
from pbprior.base.files import CERTIFICATE
from pbprior.base.plugins import is_outside
from pbprior.certificate import consistency, weights
from pbprior.certificate.findings import ALWAYS_TRUSTED, Findings
from pbprior.certificate.issuing import assessment_warnings, lasting, promise
from pbprior.certificate.migrate import parse
from pbprior.certificate.records import EvaluationRecord, ExportRecord, Record, RunRecord
from pbprior.certificate.reissue import differences, reissued

_LARGEST_FILE = 64 * 2**20


def verify(path: Path, missing_ok: bool = False, model: Path | None = None) -> Findings:
    """`path` is a certificate, or its folder. Raises PBPriorError with the faults."""
    file = path / CERTIFICATE if path.is_dir() else path
    require(file.is_file(), f"{file} does not exist. Give a certificate.json, or its folder.")
    require(file.stat().st_size <= _LARGEST_FILE, f"{file} is too large to be a certificate.")
    findings = verify_json(file.read_bytes(), str(file))
    try:
        weights.check(file.parent, findings, required=path.is_dir(), missing_ok=missing_ok)
    except (PBPriorError, ArithmeticError) as error:
        findings.faults.append(str(error))
    if model:
        weights.check_model(model, findings)
    findings.require_none(str(file))
    return findings


def verify_json(content: str | bytes, name: str = "The certificate") -> Findings:
    """Checks that the evidence is possible, and that it gives this very certificate again."""
    stored = parse(content, name)
    findings = Findings(stored)
    try:
        consistency.check(stored)
        findings.faults += differences(stored, reissued(stored))
        if not findings.faults and _lacks_a_warning(stored):
            findings.faults.append("A warning about the target or the commonest class is missing.")
    except (ValueError, ArithmeticError) as error:  # PBPriorError, or numbers out of any range.
        findings.faults.append(str(error))
    findings.require_none(name)

    if isinstance(stored, EvaluationRecord):
        findings.checked.append(
            "Each claim follows from the counts, and together they spend at most δ."
        )
    elif isinstance(stored, RunRecord):
        _describe_run(stored, findings)
    else:
        _describe_run(stored.run, findings)
        _describe_export(stored, findings)
    findings.trust(ALWAYS_TRUSTED)
    return findings


def _lacks_a_warning(record: Record) -> bool:
    """The warnings about weak claims are only counted, since their wording may change."""
    leading = promise(record)
    due = assessment_warnings(leading.assessment, leading.bound, record.risk)
    return len(record.warnings) - len(lasting(record.warnings)) < len(due)


def _describe_run(run: RunRecord, findings: Findings) -> None:
    findings.checked += [
        "Each ledger adds up to δ, and each row spends only its part.",
        "Each n follows from m and k, and is the number of examples that were counted.",
        "The hold-out bounds and the single networks' claims follow from their counts.",
    ]
    if run.gibbs_rows:
        _describe_posteriors(run.gibbs_rows[0].budget.inequality, findings)
    if run.family_size > 1:
        findings.checked.append("Every δ is divided by the size of the family of configurations.")
    if run.data["group"]:
        findings.trusted.append("The number of groups (m).")


def _describe_posteriors(inequality: str, findings: Findings) -> None:
    findings.checked += [
        "Each λ, τ and β lies on its grid, and each grid's weights sum to at most 1.",
        "The Monte Carlo bounds follow from the counts.",
    ]
    if is_outside(inequality):
        findings.unchecked.append(
            f"The Gibbs bounds. They come from {inequality}, which is not part of pbprior, and "
            "verify never imports what a file names."
        )
    else:
        findings.checked.append("Each row's bound follows from its inequality.")


def _describe_export(export: ExportRecord, findings: Findings) -> None:
    if export.is_recounted:
        findings.checked.append("The claims about model.onnx follow from its own counts.")
    if export.origin == "prior":
        findings.trusted.append("These weights are the run's prior network (weights_sha256).")
    if export.disagreement:
        findings.checked.append("The bound on the disagreement follows from its count.")
        findings.trusted.append("Where the fixed network came from (origin).")
