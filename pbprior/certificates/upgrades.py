"""From the JSON of any released format to today's. A step only adds keys."""

from collections.abc import Callable
from typing import Any

from pbprior.bounds.deployable import error_claim
from pbprior.certificates.conditions import repeat_warnings
from pbprior.certificates.records import FORMAT
from pbprior.errors import require

Json = dict[str, Any]


def upgraded(stored: Json) -> Json:
    found = stored.get("format")
    require(type(found) is int and found >= 1, "it is malformed (no format number)")
    require(
        stored["format"] <= FORMAT,
        f"it has format {found}, and this version reads up to format {FORMAT}. Upgrade pbprior",
    )
    for step in _STEPS[stored["format"] - 1 :]:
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
                error_claim(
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
        "warnings": repeat_warnings(stored["data"]["repeated_share"]),
        "rows": [row | {"tensor_variances": None} for row in stored["rows"]],
        "deployable": singles
        | {"named": None, "candidates": [network(c) for c in singles["candidates"]]},
    }


_STEPS: tuple[Callable[[Json], Json], ...] = (_from_1,)
