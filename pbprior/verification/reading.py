"""From a file to a record that fits the published schema."""

import json
import math
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, validators
from jsonschema.exceptions import best_match

from pbprior.bounds.certificate import repeat_warnings, require_format
from pbprior.errors import PBPriorError, require

SCHEMA = Path(__file__).with_name("certificate.schema.json")
_LARGEST_FILE = 64 * 2**20


def read_record(file: Path) -> dict[str, Any]:
    require(file.is_file(), f"{file} does not exist. Give a certificate.json, or its folder.")
    require(file.stat().st_size <= _LARGEST_FILE, f"{file} is too large to be a certificate.")
    return parse_record(file.read_bytes(), str(file))


def parse_record(content: str | bytes, file: str) -> dict[str, Any]:
    try:
        record = json.loads(
            content,
            parse_float=_finite,
            parse_constant=_finite,
            object_pairs_hook=_without_repeats,
        )
        require(isinstance(record, dict), "it is malformed (not a JSON object)")
        require_format(record)
        record = _upgraded(record)
        if fault := best_match(_validator().iter_errors(record)):
            message = fault.message if len(fault.message) < 200 else f"fails {fault.validator}"
            raise PBPriorError(f"it is malformed (at {fault.json_path}, {message})")
    except PBPriorError as error:
        raise PBPriorError(f"Cannot read {file}: {error}.") from error
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        raise PBPriorError(
            f"Cannot read {file}: it is malformed ({error}). Give a certificate.json as pbprior "
            "wrote it."
        ) from error
    return record


def _upgraded(record: dict[str, Any]) -> dict[str, Any]:
    if record["format"] > 1:
        return record
    if "run" in record:
        run = _upgraded(record["run"])
        return record | {"format": 2, "run": run, "warnings": run["warnings"]}
    warnings = repeat_warnings(record["data"]["repeated_share"])
    return record | {"format": 2, "split_order": "legacy", "warnings": warnings}


def _validator() -> Any:
    # To JSON Schema 3.0 is an integer. To `range` it is not.
    strict = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, x: type(x) is int)
    schema = json.loads(SCHEMA.read_bytes())
    return validators.extend(Draft202012Validator, type_checker=strict)(schema)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A reader and this check could each believe a different one of two values."""
    record = dict(pairs)
    if len(record) < len(pairs):
        raise ValueError("a key occurs twice in one object")
    return record
