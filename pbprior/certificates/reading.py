"""From JSON to a typed record."""

import json
from typing import Annotated, Any

from pydantic import Discriminator, Tag, TypeAdapter, ValidationError

from pbprior.certificates.records import EvaluationRecord, ExportRecord, Record, RunRecord
from pbprior.certificates.upgrades import kind_of, upgraded
from pbprior.errors import PBPriorError, require

RECORDS: TypeAdapter[Record] = TypeAdapter(
    Annotated[
        Annotated[RunRecord, Tag("run")]
        | Annotated[ExportRecord, Tag("export")]
        | Annotated[EvaluationRecord, Tag("evaluation")],
        Discriminator(kind_of),
    ]
)


def parse(content: str | bytes, name: str) -> Record:
    """Checks types and ranges, and no arithmetic."""
    try:
        stored = json.loads(content, object_pairs_hook=_without_repeats)
        require(isinstance(stored, dict), "it is malformed (not a JSON object)")
        return RECORDS.validate_json(json.dumps(upgraded(stored)), strict=True)
    except PBPriorError as error:
        raise PBPriorError(f"Cannot read {name}: {error}.") from error
    except (ValueError, RecursionError, KeyError, TypeError) as error:
        raise PBPriorError(
            f"Cannot read {name}: it is malformed ({_reason(error)}). Give a certificate.json as "
            "pbprior wrote it."
        ) from error


def _reason(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"at {error}: 'Field required'"
    if not isinstance(error, ValidationError):
        return repr(error)
    first = error.errors()[0]
    return f"at {'.'.join(map(str, first['loc'][1:]))!r}: {first['msg'][:200]!r}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """With a key that occurs twice, a person and this check could read different values."""
    stored = dict(pairs)
    if len(stored) < len(pairs):
        raise ValueError("a key occurs twice in one object")
    return stored
