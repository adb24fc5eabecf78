"""What a report lists: the network's inputs, its files, and where each row of the data went."""

from typing import Any

from pbprior.base import files
from pbprior.base.files import leaves
from pbprior.certificate.issuing import promise
from pbprior.certificate.records import ExportRecord, RunRecord
from pbprior.report.text import sentence

Table = tuple[list[str], list[list[str]]]
_MOST_NAMED = 12
_USES = {
    "prior": "Counted for the bound. The network never trained on them.",
    "drawn": "Trained on, and counted. The bound pays for what was learned from them.",
    "sgd": "Trained on, and counted for the run's network that this one was compared with",
    "own": "Counted for the run's network that this one was compared with",
}
_FILES = {
    files.WEIGHTS: "The weights alone, without any rule, costs or scale",
    files.PROGRAM: "From preprocessed inputs to the certified answer, for torch",
    files.ONNX: "From raw inputs to the certified answer, for ONNX Runtime",
    files.NETWORK: "The network's class and arguments",
    files.PREPROCESSING: "The classes, and how inputs are prepared",
}


def inputs(preprocessing: dict[str, Any]) -> Table:
    headers, spec = ["input", "what it is"], preprocessing["inputs"]
    if "columns" in preprocessing:
        return headers, [[column["name"], _column(column)] for column in preprocessing["columns"]]
    if "names" in preprocessing:
        return headers, [[name, "A number"] for name in preprocessing["names"]]
    if preprocessing["kind"] == "images":
        words = "RGB, resized bicubically to {0} × {0} pixels".format(preprocessing["size"])
        if backbone := preprocessing.get("backbone"):
            words += f". It goes through the frozen backbone {backbone['name']}."
        return headers, [["an image", words]]
    if preprocessing.get("pixels"):
        return headers, [["an image", "{} channels of {} × {} bytes".format(*spec["shape"])]]
    is_padded = "collated" in preprocessing
    return headers, [[name, _tensor(leaf, is_padded)] for name, leaf in leaves(spec).items()]


def _column(column: dict[str, Any]) -> str:
    if names := column.get("categories"):
        shown = ", ".join(name or "a gap" for name in names[:_MOST_NAMED])
        more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        return f"One of {shown}{more}. Any other value counts as unknown."
    kind = sentence(number_form(column) or "a number")
    gap = "is flagged, and counts" if column["flag_missing"] else "counts"
    return f"{kind}. A gap {gap} as {column['scaling']['centre']:,.6g}."


def number_form(column: dict[str, Any]) -> str | None:
    """Where the number that a network gets is not the cell as it is written."""
    if "date" in column:
        return "the days since 1970"
    if "percent" in column:
        return "a share, so that 35% is 0.35"
    return f"a number of {column['unit']}" if "unit" in column else None


def _tensor(spec: dict[str, Any], is_padded: bool) -> str:
    return f"{spec['dtype']}, " + ("padded" if is_padded else f"of shape {spec['shape']}")


def rows(record: RunRecord | ExportRecord) -> Table:
    """With groups, a run knows how many rows it counted and had, and no more."""
    leading, data = promise(record), record.data
    run = record.run if isinstance(record, ExportRecord) else record
    n = next(row.n for row in run.rows if row.k == leading.k)
    training = "Trained the run's prior" if leading.origin == "own" else "Trained on"
    parts = [
        (f"Fitted the preprocessing. {training} too", data["set_aside"]),
        (training, record.m - n),
        (_USES.get(leading.origin, _USES["drawn"]), n),
    ]
    found = [[what, f"{count:,}"] for what, count in parts if count]
    if data["group"]:
        found.append([f"All groups, with {data['rows']:,} rows", f"{record.m + parts[0][1]:,}"])
    if data["unused_rows"]:
        found.append(["Rows left out by data.limit", f"{data['unused_rows']:,}"])
    if not data["group"]:
        found.append(["All", f"{data['rows'] + (data['unused_rows'] or 0):,}"])
    return ["use", "groups" if data["group"] else "rows"], found


def hashes(record: ExportRecord) -> Table:
    listed = record.files or {}
    return ["file", "what it is", "SHA-256"], [
        [n, _FILES[n], sha256] for n, sha256 in listed.items()
    ]
