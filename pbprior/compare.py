"""`pbprior compare`: several runs in one figure and one table. It needs no torch."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml

from pbprior.base.errors import PBPriorError, require
from pbprior.base.files import CERTIFICATE, CONFIG, require_unused, write_whole
from pbprior.certificate import migrate
from pbprior.certificate.records import RunRecord
from pbprior.certificate.verification import verify
from pbprior.report import comparison, figures, text
from pbprior.report.comparison import Task

_GIVE_A_RUN = "Give the folder of a finished run."


@dataclass(frozen=True)
class _Run:
    """`setup` is equal for runs that differ only in their seeds, or in where the same data lay."""

    name: str
    record: RunRecord
    setup: str


def compare(run_dirs: Sequence[Path], destination: Path) -> tuple[list[Task], list[str]]:
    """Returns the runs by their data, and the notes that belong under the table."""
    paths = list(dict.fromkeys(path.resolve() for path in run_dirs))
    require_unused(destination, "--output")
    parent = os.path.commonpath(paths)
    names = {path: str(path.relative_to(parent)) for path in paths}
    unfinished = [names[p] for p in paths if p.is_dir() and not (p / CERTIFICATE).exists()]
    runs = [_read(path, name) for path, name in names.items() if name not in unfinished]
    lacking = f" These have no certificate: {', '.join(unfinished)}." if unfinished else ""
    require(len(runs) > 1, f"A comparison needs at least two different finished runs.{lacking}")
    delta = runs[0].record.delta
    for run in runs:
        require(
            run.record.delta == delta,
            f"{runs[0].name} and {run.name} differ in δ, so their bounds cannot be compared. "
            "Compare runs that share it.",
        )

    tasks = _tasks(runs)
    notes = comparison.notes(tasks, unfinished)
    paragraphs = [text.markdown_table(*comparison.plain(tasks)), *map(text.markdown_text, notes)]
    contents = {
        # GitHub and Jupyter look for mathematics after they have decoded the entities.
        "comparison.md": "\n\n".join(paragraphs).replace("&#36;", "<span>&#36;</span>") + "\n",
        "comparison.csv": comparison.as_csv(tasks),
        "comparison.tex": comparison.as_latex(tasks, delta),
    }
    figures.save(comparison.plot(tasks), destination / "comparison")
    for name, content in contents.items():
        write_whole(destination / name, content.encode())
    return tasks, notes


def _read(path: Path, name: str) -> _Run:
    """No number is used before it is verified."""
    require((path / CERTIFICATE).is_file(), f"{path / CERTIFICATE} does not exist. {_GIVE_A_RUN}")
    record = verify(path, missing_ok=True).certificate
    if not isinstance(record, RunRecord):
        raise PBPriorError(f"{path} is an export or an evaluation. {_GIVE_A_RUN}")
    try:
        stored = yaml.safe_load((path / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise PBPriorError(f"Cannot read {path / CONFIG}: {error}") from error
    require(
        isinstance(stored, dict) and isinstance(stored.get("data"), dict),
        f"{path / CONFIG} is not the configuration of a run. Restore it from a copy.",
    )
    config = migrate.config(stored)
    config["data"] |= dict.fromkeys(("root", "source", "cache", "split_seed"))
    config |= {"seed_everything": None, "tuning": None, "ks": [row.k for row in record.rows]}
    return _Run(name, record, setup=json.dumps(config, sort_keys=True, default=str))


def _tasks(runs: Sequence[_Run]) -> list[Task]:
    """Sorts the runs by their data and risk, and within those by their setup."""
    parts: list[list[_Run]] = []
    for run in runs:
        for part in parts:
            if all(_same_task(run.record, other.record) for other in part):
                part.append(run)
                break
        else:
            parts.append([run])

    names = [part[0].record.data["name"] for part in parts]
    tasks = []
    for number, (name, part) in enumerate(zip(names, parts, strict=True), start=1):
        by_setup = defaultdict(list)
        for run in part:
            by_setup[run.setup].append(run)
        task = Task(
            name=name if names.count(name) == 1 else f"{name} ({number})",
            runs={run.name: run.record for run in part},
            groups={_label(group): [run.record for run in group] for group in by_setup.values()},
        )
        tasks.append(task)
    return tasks


def _same_task(first: RunRecord, second: RunRecord) -> bool:
    """The data's hash follows its order, so under two splits the description must decide."""
    same_split = (
        first.seeds["split_seed"] == second.seeds["split_seed"]
        and first.split_order == second.split_order
    )
    data_keys = ("sha256",) if same_split else ("name", "label", "classes", "rows")
    return _agree(first.data, second.data, data_keys) and _agree(
        first.risk, second.risk, ("kind", "limit", "parameters")
    )


def _agree(first: Mapping[str, object], second: Mapping[str, object], keys: Sequence[str]) -> bool:
    return all(first[key] == second[key] for key in keys)


def _label(group: Sequence[_Run]) -> str:
    """cnn-0 and cnn-1 become cnn-{0,1}."""
    names = [run.name for run in group]
    if len(names) == 1:
        return names[0]
    stem = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071 (labels, not paths)
    return f"{stem}{{{','.join(name.removeprefix(stem) for name in names)}}}"
