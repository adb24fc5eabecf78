"""Writes settings.md and certificate.schema.json from the code: python -m docs.generate"""

import inspect
import json
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import docstring_parser

from pbprior import networks
from pbprior.certificate.migrate import RECORDS
from pbprior.networks.factory import FROM_DATA
from pbprior.settings import SECTIONS, Settings

_HEAD = """# Settings

Every setting, with its default for bare `pbprior fit`. [Configuration](configuration.md) covers the
presets, files and the Trainer's options. `python -m docs.generate` writes this page.
"""


def _rows(kind: type, prefix: str) -> Iterator[str]:
    described = {
        p.arg_name: p.description for p in docstring_parser.parse(kind.__doc__ or "").params
    }
    defaults = vars(kind()) if is_dataclass(kind) else {}
    for name, parameter in inspect.signature(kind).parameters.items():
        default: Any = defaults.get(name, parameter.default)
        if name in FROM_DATA or (not prefix and name in (*SECTIONS, "network", "trainer")):
            continue
        if is_dataclass(default):
            yield from _rows(type(default), f"{prefix}{name}.")
        else:
            key = "seed_everything" if name == "seed" else prefix + name
            meaning = " ".join(str(described[name]).split()).replace("*", r"\*")
            yield f"| `{key}` | `{json.dumps(default)}` | {meaning} |"


def settings_page() -> str:
    parts = [("General", Settings, "")]
    parts += [(name, kind, f"{name}.") for name, kind in SECTIONS.items()]
    parts += [
        (f"network: {name}", getattr(networks, name), "network.") for name in networks.__all__
    ]
    lines = [_HEAD]
    for title, kind, prefix in parts:
        lines += [f"## {title}\n", f"{inspect.cleandoc(kind.__doc__ or '').splitlines()[0]}\n"]
        if rows := list(_rows(kind, prefix)):
            lines += ["| Key | Default | Meaning |", "|---|---|---|", *rows, ""]
    return "\n".join(lines)


if __name__ == "__main__":
    docs, schema = (
        Path(__file__).parent,
        json.dumps(RECORDS.json_schema(), indent=1, ensure_ascii=False),
    )
    (docs / "settings.md").write_text(settings_page(), encoding="utf-8")
    (docs / "certificate.schema.json").write_text(schema + "\n", encoding="utf-8")
