"""The certificates that users get: the stored records, which also print themselves."""

from dataclasses import replace
from typing import Any, cast

from pbprior.certificate.records import EvaluationRecord, ExportRecord, Record, RunRecord
from pbprior.certificate.verification import verify_json
from pbprior.report import page, text


class _Printed:
    def __repr__(self) -> str:
        return text.plain(cast(Record, self))

    def details(self) -> str:
        """The claims, the other bounds, and every assumption and warning, as --details true."""
        return text.plain(cast(Record, self), details=True)


class Certificate(_Printed, RunRecord):
    """The certificate of a run."""

    def _repr_html_(self) -> str:
        return page.notebook(self)

    @staticmethod
    def from_json(text: str | bytes) -> Any:
        """Open a certificate of any kind and format, and redo its arithmetic."""
        return shown(verify_json(text).certificate)


class NetworkCertificate(_Printed, ExportRecord):
    """The certificate of one exported network."""

    @classmethod
    def of(cls, record: ExportRecord) -> "NetworkCertificate":
        return cls(**vars(replace(record, run=Certificate(**vars(record.run)))))


class EvaluationCertificate(_Printed, EvaluationRecord):
    """The certificate of a model's predictions on a test set."""


def shown(record: Record) -> Record:
    """The same record, as the class that prints itself."""
    if isinstance(record, ExportRecord):
        return NetworkCertificate.of(record)
    return (Certificate if isinstance(record, RunRecord) else EvaluationCertificate)(**vars(record))
