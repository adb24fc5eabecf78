"""The certificate of one network of a run."""

import hashlib
from collections.abc import Sequence
from typing import Any

from torch import nn

from pbprior.bounds.deployable import Candidate, Disagreement
from pbprior.certificates.conditions import export_headline, lasting, served_files, with_warnings
from pbprior.certificates.records import (
    FORMAT,
    Conversion,
    ExportRecord,
    RunRecord,
    UnlabelledFacts,
)
from pbprior.errors import require
from pbprior.storage.run_folder import serialise


def require_exportable(run: RunRecord, kind: str) -> None:
    named = run.deployable.named
    require(
        named is None or (named != "gibbs" and kind in ("best", named)),
        f"This run gave all of δ to the {named} classifier, so no other can be exported. Run fit "
        "again without --certify or a target.",
    )


def describe(
    run: RunRecord,
    origin: Any,
    measured: Candidate,
    network: nn.Module,
    warnings: Sequence[str] | None = None,
    gap: Disagreement | None = None,
    unlabelled: UnlabelledFacts | None = None,
    conversion: Conversion | None = None,
    files: dict[str, str] | None = None,
) -> ExportRecord:
    record = ExportRecord(
        format=FORMAT,
        **export_headline(run, origin, measured, gap, conversion),
        warnings=tuple(lasting(run.warnings) if warnings is None else warnings),
        doubts=run.doubts,
        origin=origin,
        weights_sha256=hashlib.sha256(serialise(network.state_dict())).hexdigest(),
        measured=measured,
        disagreement=gap,
        unlabelled=unlabelled,
        run=run,
        files=files,
        conversion=conversion,
        served=served_files(
            measured.assessment and measured.assessment.rule, run.risk, bool(conversion)
        ),
    )
    return with_warnings(record)
