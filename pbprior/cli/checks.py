"""The commands that read stored certificates. They start without torch."""

from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pbprior.base.errors import one_line, require
from pbprior.cli.options import Once, flag

_SPELLINGS = {
    "max_error": "risk <=",
    "max_subgroup_error": "risk in each subgroup <=",
    "min_recall": "recall everywhere >=",
    "min_coverage": "coverage everywhere >=",
}


def verify(parser: ArgumentParser, args: Sequence[str]) -> None:
    add = partial(parser.add_argument, action=Once)
    parser.add_argument("path", type=Path, help="A certificate.json, or the folder that holds it.")
    parser.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="CLAIM",
        help='Fail unless it proves this, such as "recall[yes] >= 0.8", "difference <= 0", '
        '"error where sex=F <= 0.1" or "f1 in each subgroup >= 0.7". It may be repeated.',
    )
    for name, spelling in _SPELLINGS.items():
        add(f"--{name}", type=float, metavar="X", help=f'Short for --require "{spelling} X".')
    add("--model", type=Path, help="Fail unless this is the certified file.")
    add("--risk.kind", dest="kind", help="Fail if it certifies another risk.")
    add("--max_delta", type=float, help="Fail if δ is higher. By default 0.05.")
    parser.add_argument(
        "--strict",
        type=flag,
        nargs="?",
        const=True,
        default=False,
        help="Be a gate with no other option. Every gate also fails on a tuning note.",
    )
    parser.add_argument(
        "--details",
        type=flag,
        nargs="?",
        const=True,
        default=False,
        help="List what was checked, and what is taken on trust.",
    )
    given = parser.parse_args(args)
    from pbprior.certificate import gate, verification
    from pbprior.report import text

    limits = {spelling: getattr(given, name) for name, spelling in _SPELLINGS.items()}
    spelled = [f"{spelling} {limit}" for spelling, limit in limits.items() if limit is not None]
    requirements = list(map(gate.Requirement.parse, given.require))
    requirements += [replace(gate.Requirement.parse(s), of_claimed_classes=True) for s in spelled]
    findings = verification.verify(
        given.path.expanduser(), model=given.model and given.model.expanduser()
    )
    print(text.verification(findings, given.details, given.path.expanduser()))
    if given.strict or requirements or (given.max_delta, given.kind) != (None, None):
        print(text.gate_subject(findings.certificate))
        faults = one_line(
            "; ".join(gate.faults(findings, requirements, given.max_delta, given.kind))
        )
        require(not faults, f"The certificate promises too little: {faults}.")
        print("The gate passes.")


def compare(parser: ArgumentParser, args: Sequence[str]) -> None:
    parser.add_argument("runs", type=Path, nargs="+", help="Folders of finished runs.")
    parser.add_argument(
        "--output", type=Path, default="comparison", help="A new folder for the figure and table."
    )
    given = parser.parse_args(args)
    from rich.console import Console

    from pbprior.compare import compare as compare_runs
    from pbprior.report import comparison, text

    output = given.output.expanduser()
    tasks, notes = compare_runs([run.expanduser() for run in given.runs], output)
    Console(width=160).print(text.terminal_table(*comparison.plain(tasks)))
    print(*notes, f"The figure and the tables are in {output}.", sep="\n")
