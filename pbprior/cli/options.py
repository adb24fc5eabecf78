"""Options as people type them, for the commands that do without Lightning's parser."""

import codecs
import io
import sys
from argparse import Action, ArgumentParser, Namespace
from typing import Any, NoReturn

import yaml

from pbprior.base.errors import one_line, require


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(one_line(message))


class Once(Action):
    """Refuses a second value, which argparse would silently put in the place of the first."""

    def __call__(self, parser: ArgumentParser, given: Namespace, value: Any, _: Any = None) -> None:
        require(getattr(given, self.dest) in (None, value), twice(self.option_strings[0]))
        setattr(given, self.dest, value)


def twice(flag: str) -> str:
    remedy = {
        "--by": "For subgroups of two columns, join them into one, such as sex_region.",
        "--label": 'Several yes-or-no labels are one list, as in "[rain, wind]".',
    }.get(flag.replace("data.", ""), "")
    return f"{flag} is given twice, and the first would be lost. Give it once. {remedy}".strip()


def add_table_options(parser: ArgumentParser) -> None:
    parser.add_argument("--data.encoding", dest="encoding", type=or_null, help="As in fit.")
    parser.add_argument("--data.sheet", dest="sheet", type=or_null, help="As in fit.")
    parser.add_argument(
        "--data.decimal",
        dest="decimal",
        type=or_null,
        choices=["point", "comma", None],
        metavar="{point,comma}",
        help="As in fit.",
    )


def or_null(text: str) -> str | None:
    return None if text == "null" else text


def is_listed(text: str) -> bool:
    """Is it a list like "[rain, wind]"? Without a comma, the brackets are part of a name."""
    return text.startswith("[") and "," in text


def names_in(listed: str) -> list[str]:
    try:
        return list(map(str, yaml.load(listed, yaml.BaseLoader)))
    except yaml.YAMLError:
        return [item.strip() for item in listed.strip("[]").split(",")]


def columns(text: str) -> str | list[str]:
    return names_in(text) if is_listed(text) else text


def structured(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(text) from error


def flag(text: str) -> bool:
    if text.lower() not in ("true", "yes", "false", "no"):
        raise ValueError(text)
    return text.lower() in ("true", "yes")


_IN_WORDS = {"δ": "delta", "λ": "lambda", "τ": "tau", "β": "beta", "≤": "<=", "≥": ">=", "−": "-"}
_IN_WORDS |= {"±": "+/-", "×": "x", "–": "-", "…": "...", "─": "-"}


def spell_out_signs() -> None:
    """A pipe on Windows is in cp1252, which has no δ or ≤. Other such letters are escaped."""

    def in_words(error: Any) -> tuple[str, int]:
        lacking = error.object[error.start : error.end].translate(str.maketrans(_IN_WORDS))
        return lacking.encode("ascii", "backslashreplace").decode(), error.end

    codecs.register_error("pbprior.in_words", in_words)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="pbprior.in_words")
