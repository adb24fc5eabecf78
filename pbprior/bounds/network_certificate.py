"""The certificate of one exported network."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

from pbprior.bounds.accountant import LedgerEntry
from pbprior.bounds.certificate import FORMAT, Certificate
from pbprior.bounds.deployable import Candidate, Disagreement

FRESH_INPUTS = (
    "the unlabelled inputs were drawn independently from the same distribution, and played no "
    "part in training or choosing this network."
)


@dataclass(frozen=True)
class NetworkCertificate:
    """With probability 1 − `delta`, the network with these weights errs at most `bound`.

    It carries the certificate of its `run`, which shows how δ was divided.
    """

    origin: Literal["drawn", "prior", "sgd", "own"]
    weights_sha256: str
    measured: Candidate
    disagreement: Disagreement | None
    unlabelled: dict[str, Any] | None
    run: Certificate
    warnings: tuple[str, ...]

    @property
    def classifier(self) -> str:
        return "drawn network" if self.origin == "drawn" else "fixed network"

    @property
    def bound(self) -> float:
        return (self.disagreement or self.measured).bound

    @property
    def k(self) -> float:
        return self.measured.k

    @property
    def delta(self) -> float:
        return self.run.delta

    @property
    def m(self) -> int:
        return self.run.m

    @property
    def data(self) -> dict[str, Any]:
        return self.run.data

    @property
    def ledger(self) -> tuple[LedgerEntry, ...]:
        return self.run.deployable.ledger if self.run.deployable else ()

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        return self.run.deployable.candidates if self.run.deployable else ()

    @property
    def assumptions(self) -> tuple[str, ...]:
        return self.run.assumptions + ((FRESH_INPUTS,) if self.disagreement else ())

    def to_json(self) -> str:
        head = {name: getattr(self, name) for name in ("classifier", "bound", "k", "delta", "m")}
        head |= {"ledger": [asdict(entry) for entry in self.ledger]}
        head |= {"assumptions": self.assumptions}
        record = {"format": FORMAT} | head | asdict(self) | {"run": self.run.to_record()}
        return json.dumps(record, indent=2, allow_nan=False) + "\n"

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "NetworkCertificate":
        gap = record["disagreement"]
        return cls(
            record["origin"],
            record["weights_sha256"],
            Candidate(**record["measured"]),
            gap and Disagreement(**(gap | {"reference": Candidate(**gap["reference"])})),
            record["unlabelled"],
            Certificate.from_record(record["run"]),
            tuple(record["warnings"]),
        )

    def __repr__(self) -> str:
        from pbprior.report import text  # Late, so that this package stands alone.

        return "\n".join([*text.network_notes(self), "", text.network_guarantee(self)])
