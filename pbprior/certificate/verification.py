"""Checks a stored certificate without the data. It never imports what a file names."""

from pathlib import Path

from pbprior.base.errors import PBPriorError, require
from pbprior.base.files import CERTIFICATE
from pbprior.certificate import arithmetic, trust, weights
from pbprior.certificate.findings import Findings
from pbprior.certificate.migrate import parse

_LARGEST_FILE = 64 * 2**20


def verify(path: Path, missing_ok: bool = False, model: Path | None = None) -> Findings:
    """`path` is a certificate, or its folder. Raises PBPriorError, listing every fault."""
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
    findings = Findings(parse(content, name))
    try:
        arithmetic.check(findings)
    except (PBPriorError, ArithmeticError) as error:
        findings.faults.append(str(error))
    findings.require_none(name)
    findings.trusted += trust.trusted(findings.certificate, trust.ALWAYS)
    return findings
