"""`pbprior monitor`. It imports torch only to predict."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pbprior.base.errors import require
from pbprior.cli.options import Once, add_table_options, columns, structured

_BROKEN = 2


def monitor(parser: ArgumentParser, args: Sequence[str]) -> int:
    add = partial(parser.add_argument, action=Once)
    parser.add_argument("path", type=Path, help="An evaluation, an export or a run.")
    add("--input", type=Path, required=True, help="The whole log, a table in order of arrival.")
    add("--label", type=columns, help="The column of labels. By default the certificate's.")
    add(
        "--prediction",
        type=columns,
        help="The column of answers. By default an export or a run predicts them, and an "
        "evaluation takes the column prediction.",
    )
    add("--score", type=columns, help="As in evaluate. The certified threshold is applied.")
    add("--baseline", type=columns, help="The old model's answers, for a claimed difference.")
    add("--by", help="The column of subgroups. By default the certificate's.")
    add("--group", help="The column of groups. By default the certificate's.")
    parser.add_argument(
        "--delta", type=float, default=0.05, help="The chance of ever raising a false alarm."
    )
    add("--output", type=Path, help="A png, pdf or svg file for the evidence. It is replaced.")
    add("--risk.kind", dest="risk", type=structured, help="The certified risk, if it is yours.")
    add("--network", help="As in predict.")
    add("--init_args", type=json.loads, help="As in predict.")
    add_table_options(parser)
    add("--data.date_order", dest="date_order", choices=["dmy", "mdy"], help="As in fit.")
    given = parser.parse_args(args)
    from pbprior.certificate.gate import shipped
    from pbprior.certificate.records import EvaluationRecord
    from pbprior.certificate.verification import verify
    from pbprior.data.readers import log
    from pbprior.data.tables.shape import Request
    from pbprior.monitoring import monitor_log
    from pbprior.settings import OF_NEW_ROWS

    path, file = given.path.expanduser(), given.input.expanduser()
    record = verify(path, missing_ok=True).certificate
    has_answers = bool(given.prediction or given.score)
    predicts = not (has_answers or isinstance(record, EvaluationRecord))
    certified = _network(path, given.network, given.init_args) if predicts else record

    data, assessment = record.data, shipped(record).assessment
    usual_label = data["classes"] if record.risk["labels"] == "flags" else data["label"]
    options = {
        "label": given.label or usual_label or "label",
        "prediction": given.prediction if has_answers or predicts else "prediction",
        "score": given.score,
        "group": given.group or data["group"],
        "by": given.by,
        "baseline": given.baseline,
    }
    # With `keeps_gaps`, the rows are those that the network answers.
    request = Request(encoding=given.encoding, sheet=given.sheet, keeps_gaps=predicts)
    amounts = record.risk["labels"] == "number"
    by = assessment.by if assessment else None
    rows = log.read(file, options, by, request, given.decimal, amounts)
    reading = {name: getattr(given, name) for name in OF_NEW_ROWS}
    inputs = file if predicts else None
    found = monitor_log(certified, rows, given.delta, given.risk, inputs, reading)
    if given.output:
        found.draw(given.output)
    print(found)
    return _BROKEN if found.broken else 0


def _network(path: Path, network: str | None, init_args: Any) -> Any:
    from pbprior.deploy.predict import opened
    from pbprior.run_folder import RunFolder

    require(isinstance(init_args, dict | None), 'Give --init_args as {"name": value}.')
    folder = RunFolder(path if path.is_dir() else path.parent)
    preprocessing = folder.preprocessing()
    require(
        preprocessing["kind"] == "table" or "names" in preprocessing,
        "This network takes images or arrays, which a table does not hold. Put its answers in the "
        "log, and give --prediction. In Python, pbprior.monitor takes inputs=.",
    )
    return opened(folder, network, init_args)
