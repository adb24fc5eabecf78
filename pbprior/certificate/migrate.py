"""From the JSON of any released format to today's."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Discriminator, Tag, TypeAdapter, ValidationError

from pbprior.base.errors import PBPriorError, require
from pbprior.bounds.claims import in_units, risk_claim
from pbprior.bounds.deployable import Deployable
from pbprior.bounds.fields import ERROR_FACTS
from pbprior.certificate.issuing import RECORD_FAMILIES, run_headline, served_files
from pbprior.certificate.records import (
    FORMAT,
    EvaluationRecord,
    ExportRecord,
    Record,
    Row,
    RunRecord,
)

Json = dict[str, Any]
# The first words of those warnings of format 2 that leave the guarantee true.
_REMARKS_OF_2 = (
    "The bound does not beat",
    "The target cannot be proved",
    "Left out, because in the",
    "torch.export cannot trace",
    "The exported program takes",
)
_DEFAULTS_TUNED = (
    "pbprior's default settings were chosen on all of MNIST. The bound pays neither for that nor "
    "for any further tuning."
)
_FAMILY_TUNED = (
    "Its family is as large as that of a preset that was tuned on all of MNIST or Fashion-MNIST. "
    "That family was widened during the search, so on those data it pays only approximately."
)


def kind_of(stored: Json) -> str:
    return "export" if "run" in stored else "evaluation" if "assessment" in stored else "run"


def upgraded(stored: Json) -> Json:
    found = stored.get("format")
    require(type(found) is int and found >= 1, "it is malformed (no format number)")
    require(
        stored["format"] <= FORMAT,
        f"it has format {found}, and this version reads up to format {FORMAT}. Upgrade pbprior",
    )
    require(stored.get("run", stored)["format"] == found, "it is malformed (it has two formats)")
    for step, added in _STEPS[stored["format"] - 1 :]:
        require(added not in stored, f"it is malformed (format {found} has no {added})")
        stored = step(stored) | {"format": stored["format"] + 1}
    return stored


def _from_1(stored: Json) -> Json:
    """Format 1 had one split order, one λ, no payment for tuning, and only kl for a drawn network.

    It claimed the error alone, and had no groups. It stored no warnings, but one of them
    can be recovered.
    """

    def network(candidate: Json) -> Json:
        return candidate | {"trade_off": None, "assessment": None}

    if "run" in stored:
        run, gap = _from_1(stored["run"]) | {"format": 2}, stored["disagreement"]
        return stored | {
            "run": run,
            "claims": [
                risk_claim(
                    ERROR_FACTS,
                    stored["bound"],
                    stored["measured"]["n"],
                    stored["measured"]["delta"] + (gap["delta"] if gap else 0),
                )
            ],
            "rule": None,
            "warnings": run["warnings"],
            "measured": network(stored["measured"]),
            "disagreement": gap and gap | {"reference": network(gap["reference"])},
        }
    singles, data = stored["deployable"], stored["data"]
    return stored | {
        "split_order": "legacy",
        "family_size": 1,
        "headline": "gibbs",
        "data": data | {"label": None, "group": None, "rows": stored["m"] + data["set_aside"]},
        "warnings": _about_repeats(data),
        "rows": [row | {"tensor_variances": None} for row in stored["rows"]],
        "deployable": singles
        | {"named": None, "candidates": [network(c) for c in singles["candidates"]]},
    }


def _from_2(stored: Json) -> Json:
    """Format 2 said nothing of unpaid tuning, and had one kind of warning, of score and of risk.

    It had no ONNX files, and no hashes of model.pt2, network.json or an evaluated model.
    """
    score = "given" if "assessment" in stored else "outputs"

    def with_rules(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(with_rules, part))
        if not isinstance(part, dict):
            return part
        added: Json = (
            {"score": score, "margin": 0.0, "ordered": False} if "threshold" in part else {}
        )
        if "rate" in part:
            added = {"where": None} | ({"limit": 1.0} if part["rate"] == "error" else {})
        return {key: with_rules(value) for key, value in part.items()} | added

    now = with_rules(stored) | {"risk": ERROR_FACTS}
    now["remarks"] = [w for w in stored["warnings"] if str(w).startswith(_REMARKS_OF_2)]
    if "run" in stored:
        now |= {"run": _from_2(stored["run"]) | {"format": 3}, "files": None, "conversion": None}
    elif "rows" not in stored:
        now["model"] = None
    else:
        now["data"]["unused_rows"] = None
        # Only `paper` and the defaults have this prior or this inequality.
        used = {stored["prior"], *(row["budget"]["inequality"] for row in stored["rows"])}
        on_mnist = stored["data"]["name"] in ("MNIST", "MNIST sample")
        now["tuning"] = _DEFAULTS_TUNED if on_mnist and used & {"snapshot", "linear"} else None
        if stored["family_size"] in RECORD_FAMILIES:
            now["tuning"] = _FAMILY_TUNED
    return now


def _from_3(stored: Json) -> Json:
    """Format 3's `bound` was a share of the limit, and a run's was the Gibbs classifier's."""
    now, kind = facts_from_3(stored), kind_of(stored)
    now["bound"] = in_units(stored["bound"], stored["risk"]["limit"])["at_most"]
    if kind == "export":
        # Its model.pt2 applied neither a rule nor the costs.
        lacks_rule = (stored["rule"] or stored["risk"]["kind"] == "cost") and not stored[
            "conversion"
        ]
        terms = stored["rule"], stored["risk"], bool(stored["conversion"])
        now["served"] = () if lacks_rule else served_files(*terms)
        now["run"] = _from_3(stored["run"])
        added = [doubt for doubt in now["run"]["doubts"] if doubt not in stored["run"]["warnings"]]
        now |= {key: [*now[key], *added] for key in ("warnings", "doubts")}
    elif kind == "run":
        parts = json.dumps([stored["rows"], stored["deployable"]])
        try:
            rows, networks = TypeAdapter(tuple[list[Row], Deployable]).validate_json(parts)
        except ValidationError:  # Reading the whole record names the field.
            return now
        best = min(rows, key=lambda row: row.bound)
        # An edited figure stays, for `verify` to find.
        if (stored["classifier"], stored["bound"], stored["k"]) == ("Gibbs", best.bound, best.k):
            now |= run_headline(rows, networks, stored["risk"])
    return now


def facts_from_3(stored: Json) -> Json:
    """The fields that need no row. The checkpoint of a posterior holds them too."""
    now: Json = {key: value for key, value in stored.items() if key != "remarks"}
    now["format"] = 4
    now["doubts"] = [w for w in stored["warnings"] if w not in stored["remarks"]]
    if kind_of(stored) == "run":
        now["data"] = stored["data"] | {"time": None}
        for key in ("warnings", "doubts"):
            now[key] = list(dict.fromkeys([*now[key], *_about_repeats(stored["data"])]))
    return now


def _about_repeats(data: Json) -> list[str]:
    """Before format 4, repeated inputs were counted as independent examples."""
    message = (
        f"{data['repeated_share']:.0%} of the inputs occur more than once. If rows were copied or "
        "oversampled, they are not independent and the bound is false: remove the copies."
    )
    return [message] if data["repeated_share"] > 0.05 else []


# Each step is listed with a key that it adds, so that a newer file cannot pass for an older one.
_STEPS: tuple[tuple[Callable[[Json], Json], str], ...] = (
    (_from_1, "warnings"),
    (_from_2, "remarks"),
    (_from_3, "doubts"),
)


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
