"""pbprior verify. It has a parser of its own, because LightningCLI imports torch."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from pbprior.certificates.verification import verify
from pbprior.report import text

SUMMARY = "Redo a certificate's arithmetic, and check any weights beside it. Needs no data."


def run(args: Sequence[str]) -> None:
    parser = ArgumentParser(prog="pbprior verify", description=SUMMARY)
    parser.add_argument("path", type=Path, help="A certificate.json, or the folder that holds it.")
    findings = verify(parser.parse_args(args).path.expanduser())
    print(text.verification(findings))
