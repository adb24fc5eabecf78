"""The preprocessing.json of an earlier format, in today's form."""

import math
from typing import Any


def preprocessing(stored: dict[str, Any]) -> dict[str, Any]:
    """A new record. Formats 1 to 3 are those without a profile."""
    record = {key: value for key, value in stored.items() if key != "reader"}
    if "backbone" in stored:  # Format 1 stored no signature, so there is none to compare.
        record["backbone"] = {"features": "stages", "signature": None} | stored["backbone"]
    if "profile" in stored:
        return record
    # These runs kept rows of totals, left merged cells empty, and refused no spelling of a name.
    record["as_is"] = True
    if stored["kind"] == "table" and "reader" not in stored:  # Format 1.
        record["widest_header"] = True
    record["profile"] = _wide_profile(stored.get("columns", []))
    return record


def _wide_profile(columns: list[dict[str, Any]]) -> dict[str, Any]:
    """What the categories and scalings imply about the inputs, with much room to spare."""
    summaries = {}
    for column in columns:
        categories, scaling = column.get("categories", ()), column.get("scaling")
        has_gaps = column.get("flag_missing", "" in categories)
        summary: dict[str, Any] = {"gaps": 0.5 if has_gaps else 0.0}
        if not scaling:
            summary |= {"unknown": 0.09 if len(categories) < 20 else 1.0, "rare": []}
        elif scaling["centre"]:  # In a column of mostly zeros, every other value is far out.
            tamed = [scaling["mean"] + scaling["std"] * z for z in (-4, -1.3, 0, 1.3, 4)]
            summary["values"] = [scaling["centre"] + scaling["width"] * math.sinh(t) for t in tamed]
        summaries[column["name"]] = summary
    return {"rows": 100, "units": 100, "columns": summaries}
