"""Arguments as people type them, in the form that the parser needs."""

import json

from pbprior.base.errors import require
from pbprior.cli.light import is_listed, names_in, twice
from pbprior.presets import TEXT_LISTS, read_config

_CONFIG = ("--config", "-c")
_LISTS = ("ks", "claims", "prior.variances", "posterior.parameters", *TEXT_LISTS)
_COLUMNS = ("by", "data.group", "data.label", "data.time")


def normalised(args: list[str]) -> list[str]:
    """Each file of settings is read here, and a list needs no brackets."""
    result: list[str] = []
    rest = list(args)
    while rest:
        arg = rest.pop(0)
        flag, equals, value = arg.partition("=")
        name = flag.removeprefix("--")
        is_list = name in _LISTS or (name == "data.label" and is_listed(value or "".join(rest[:1])))
        if not (flag in _CONFIG or (flag != name and is_list)) or not (equals or rest):
            result.append(arg)
            continue
        values = [value if equals else rest.pop(0)]
        if flag in _CONFIG:
            result += [flag, json.dumps(read_config(values[0]), ensure_ascii=False, default=str)]
            continue
        while rest and not rest[0].startswith("-"):
            values.append(rest.pop(0))
        result.append(f"{flag}={_as_list(name, values)}")
    return _without_lost_columns(result)


def _without_lost_columns(args: list[str]) -> list[str]:
    """The parser keeps an option's last value, so lists of columns are joined here."""
    result: list[str] = []
    given: dict[str, str] = {}
    for arg, following in zip(args, [*args[1:], ""], strict=False):
        flag, equals, value = arg.partition("=")
        name, value = flag[2:] if flag.startswith("--") else "", value if equals else following
        before = given.get(name, "null")
        if name in TEXT_LISTS and equals and before[0] == value[0] == "[":
            value = json.dumps(json.loads(before) + json.loads(value), ensure_ascii=False)
            arg = f"{flag}={value}"
        require(name not in _COLUMNS or "null" in (before, value) or before == value, twice(flag))
        given[name] = value
        result.append(arg)
    return result


def _as_list(name: str, values: list[str]) -> str:
    first = values[0].strip()
    if first == "null" or first.startswith("${"):
        return first
    listed = " ".join(values) if first.startswith("[") else f"[{', '.join(values)}]"
    if name not in (*TEXT_LISTS, "posterior.parameters", "data.label"):
        return listed
    items = [item.strip() for value in values for item in value.split(",")]
    return json.dumps(names_in(listed) if first.startswith("[") else items, ensure_ascii=False)
