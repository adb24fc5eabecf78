"""`pbprior compare`: several runs in one figure and one table."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pbprior.base.errors import one_line, require
from pbprior.base.files import require_unused, write_whole
from pbprior.certificate.gate import doubts
from pbprior.certificate.records import RunRecord
from pbprior.report import comparison, figures, text
from pbprior.report import comparison as tables
from pbprior.run_folder import RunFolder

Runs = dict[str, RunFolder]


def compare(run_dirs: Sequence[Path], destination: Path) -> tuple[list[comparison.Task], list[str]]:
    """Returns the runs by their data, and the notes that belong under the table."""
    paths = list({path.resolve(): None for path in run_dirs})
    require(len(paths) > 1, "A comparison needs at least two different runs.")
    require_unused(destination, "--output")
    parent = os.path.commonpath(paths)
    runs = {str(path.relative_to(parent)): RunFolder(path) for path in paths}
    (first, delta), *others = ((name, run.certificate().delta) for name, run in runs.items())
    for name, other in others:
        require(
            other == delta,
            f"{first} and {name} differ in δ, so their bounds cannot be compared. Compare runs "
            "that share it.",
        )
    tasks = _tasks(runs)
    notes = [tables.SPREAD]
    for task in (task for task in tasks if len(task.runs) > 1):
        notes.append(f"{task.name}: " * (len(tasks) > 1) + comparison.price_of_picking(task.runs))
    warned = (doubt for run in runs.values() for doubt in doubts(run.certificate()))
    notes = list(map(one_line, notes + [f"Warning: {doubt}" for doubt in dict.fromkeys(warned)]))

    page = "\n\n".join([text.markdown_table(*tables.plain(tasks)), *map(text.markdown_text, notes)])
    written = {"md": f"{page}\n", "csv": tables.as_csv(tasks), "tex": tables.as_latex(tasks, delta)}
    figures.save(comparison.plot(tasks), destination / "comparison")
    for suffix, content in written.items():
        write_whole(destination / f"comparison.{suffix}", content.encode())
    return tasks, notes


def _tasks(runs: Runs) -> list[comparison.Task]:
    parts: list[Runs] = []
    for name, run in runs.items():
        alike = (p for p in parts if all(_same_task(run, other) for other in p.values()))
        if (part := next(alike, None)) is None:
            parts.append(part := {})
        part[name] = run
    tasks, titles = [], [next(iter(part.values())).certificate().data["name"] for part in parts]
    for number, (title, part) in enumerate(zip(titles, parts, strict=True), 1):
        by_setup: dict[str, list[str]] = defaultdict(list)
        for name, run in part.items():
            by_setup[_setup(run)].append(name)
        records = {name: run.certificate() for name, run in part.items()}
        groups = {_label(names): [records[name] for name in names] for names in by_setup.values()}
        title += f" ({number})" * (titles.count(title) > 1)
        tasks.append(comparison.Task(title, records, groups))
    return tasks


def _same_task(*pair: RunFolder) -> bool:
    """The data's hash follows its order, so under two splits the description must decide."""
    first, second = (run.certificate() for run in pair)

    def agree(of: Callable[[RunRecord], Any]) -> bool:
        return of(first) == of(second)

    described: tuple[str, ...] = ("sha256",)
    if not agree(lambda run: (run.seeds["split_seed"], run.split_order)):
        described = ("name", "label", "classes", "rows")
    return agree(lambda run: [dict(run.data)[key] for key in described]) and agree(_risk)


def _risk(run: RunRecord) -> tuple:
    return run.risk["kind"], run.risk["limit"], run.risk["parameters"]


def _setup(run: RunFolder) -> str:
    """Equal for runs that differ only in their seeds, or in where the same data lay."""
    config, ks = run.config(), [row.k for row in run.certificate().rows]
    config["data"] |= dict.fromkeys(("root", "source", "cache", "split_seed"))
    config |= {"seed_everything": None, "tuning": None, "ks": ks}
    return json.dumps(config, sort_keys=True, default=str)


def _label(names: list[str]) -> str:
    """cnn-0 and cnn-1 become cnn-{0,1}."""
    if len(names) == 1:
        return names[0]
    stem = os.path.commonprefix(names).rstrip("0123456789")  # noqa: RUF071 (labels, not paths)
    return f"{stem}{{{','.join(name.removeprefix(stem) for name in names)}}}"
