"""Checks a stored certificate without the data. Nothing here imports torch."""

from pathlib import Path
from typing import Any

from pbprior.bounds.certificate import Certificate
from pbprior.bounds.network_certificate import NetworkCertificate
from pbprior.errors import PBPriorError
from pbprior.files import CERTIFICATE
from pbprior.verification import arithmetic, weights
from pbprior.verification.findings import Findings
from pbprior.verification.reading import parse_record, read_record


def verify(path: Path, missing_ok: bool = False) -> Findings:
    """`path` is a certificate, or its folder. Raises PBPriorError, listing every fault."""
    file = path / CERTIFICATE if path.is_dir() else path
    findings = _arithmetic(read_record(file), file)
    try:
        assert findings.certificate is not None
        weights.check(findings.certificate, file.parent, findings, path.is_dir(), missing_ok)
    except (PBPriorError, ArithmeticError) as error:
        findings.faults.append(str(error))
    findings.require_none(file)
    return findings


def verify_text(text: str) -> Any:
    return _arithmetic(parse_record(text, "the certificate"), Path(CERTIFICATE)).certificate


def _arithmetic(record: dict[str, Any], file: Path) -> Findings:
    findings = Findings()
    try:
        if record["classifier"] == "Gibbs":
            findings.certificate = Certificate.from_record(record)
            arithmetic.check_run(findings.certificate, record, findings)
        else:
            findings.certificate = NetworkCertificate.from_record(record)
            arithmetic.check_network(findings.certificate, record, findings)
    except (PBPriorError, ArithmeticError) as error:
        findings.faults.append(str(error))
    findings.require_none(file)
    return findings
