"""pbprior verify. It has a parser of its own, because LightningCLI imports torch."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from pbprior.bounds.certificate import Certificate
from pbprior.report import text
from pbprior.verification import verify

SUMMARY = "Redo a certificate's arithmetic, and check any weights beside it. Needs no data."


def run(args: Sequence[str]) -> None:
    parser = ArgumentParser(prog="pbprior verify", description=SUMMARY)
    parser.add_argument("path", type=Path, help="A certificate.json, or the folder that holds it.")
    findings = verify(parser.parse_args(args).path.expanduser())
    certificate = findings.certificate
    assert certificate is not None
    assumed = [line[:1].upper() + line[1:] for line in certificate.assumptions]
    for title, lines in (
        ("Checked", findings.checked),
        ("Taken on trust", findings.trusted + assumed),
        ("Warnings", certificate.warnings),
    ):
        if lines:
            print(f"{title}:", *(f"  - {text.one_line(line)}" for line in lines), sep="\n")
    if isinstance(certificate, Certificate):
        sentence = text.guarantee(certificate)
    else:
        sentence = text.network_guarantee(certificate)
    verdict = "The certificate holds up."
    if certificate.warnings:
        verdict = "The arithmetic holds up, but the warnings above may void the guarantee."
    print(f"\n{verdict} {text.one_line(sentence)}")
