"""`pbprior evaluate` and `pbprior plan`. They start without torch."""

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pbprior.base.errors import require
from pbprior.cli.options import Once, add_table_options, columns, flag, structured

_CHANCES = (0.5, 0.8, 0.95)


def evaluate(parser: ArgumentParser, args: Sequence[str]) -> None:
    add = partial(parser.add_argument, action=Once)
    add("--input", type=Path, required=True, help="A table of the test set.")
    add("--label", type=columns, required=True, help="The column of labels. For hamming, a list.")
    add("--prediction", type=columns, help="The model's answers. For hamming or top_k, a list.")
    parser.add_argument("--output", type=Path, help="A new folder for the certificate and report.")
    add("--model", type=Path, help="The model's file. It is only hashed, for verify --model.")
    add(
        "--score",
        type=columns,
        help="For an AUC or a target: the positive's score, the confidence, or an interval's "
        "relative width. For sets or top_k, a list with a column for each class.",
    )
    add("--baseline", type=columns, help="Another model's answers, to bound the difference.")
    add("--family_size", type=int, help="The model was picked on this test set, from so many.")
    add(
        "--by",
        help="Repeat the claims for each value of this column, such as sex or region. Unlike "
        "--group, it does not say which rows are independent.",
    )
    add("--group", help="The column that names each row's patient or customer.")
    add(
        "--independent",
        type=flag,
        help="Declare the rows independent, although some are equal or share an identifier.",
    )
    parser.add_argument("--delta", type=float, default=0.05, help="Total probability of failure.")
    parser.add_argument("--claims", default="[error, recall]", help="Or precision, f1 and auc.")
    add("--prevalence", type=float, help="The positive class's share in use, for its precision.")
    parser.add_argument("--target.positive", help="The class to find, or that of an AUC.")
    parser.add_argument("--target.recall", type=float, help="The share of it to find.")
    parser.add_argument("--target.precision", type=float, help="The least share of right flags.")
    parser.add_argument("--target.false_alarms", type=float, help="The most of the rest to flag.")
    parser.add_argument("--target.answered_error", type=float, help="Abstain to reach this error.")
    parser.add_argument("--target.coverage", type=float, help="Of intervals or sets, such as 0.9.")
    risk = {"kind": structured, "k": int, "costs": structured, "limit": float, "tolerance": float}
    for name, kind in (risk | {"unit": str}).items():
        parser.add_argument(f"--risk.{name}", type=kind, help="As in fit.")  # type: ignore[arg-type]
    add("--details", type=flag, nargs="?", const=True, help="Print every claim and assumption.")
    add_table_options(parser)
    parser.add_argument("--data.case_sensitive", dest="cases", type=flag, help="As in fit.")
    parser.add_argument("--data.verbatim", dest="verbatim", type=flag, help="As in fit.")
    given = parser.parse_args(args)
    from pbprior.data.names import Spelling
    from pbprior.data.readers import predictions
    from pbprior.data.tables.shape import Request
    from pbprior.evaluation import evaluate_columns
    from pbprior.report import text
    from pbprior.settings import Settings

    claims = [name.strip("'\" ") for name in given.claims.strip("[]").split(",")]
    target, risk = _under("target.", given), _under("risk.", given)
    asked = {"delta": given.delta, "claims": claims, "prevalence": given.prevalence}
    settings = Settings.of(asked | {"target": target, "risk": risk})
    options = {name: getattr(given, name) for name in predictions.OPTIONS}
    request = Request(encoding=given.encoding, sheet=given.sheet)
    amounts = settings.built_risk().labels == "number"
    table = predictions.read(given.input.expanduser(), options, request, given.decimal, amounts)
    table = replace(table, spelling=Spelling(bool(given.cases), bool(given.verbatim)))
    output = given.output and given.output.expanduser()
    family_size = 1 if given.family_size is None else given.family_size
    certificate = evaluate_columns(
        table, settings, output, given.model, bool(given.independent), family_size
    )
    print(text.written(certificate, output, bool(given.details)))


def plan(parser: ArgumentParser, args: Sequence[str]) -> None:
    parser.add_argument(
        "--error", type=float, required=True, help="The true error that you expect."
    )
    parser.add_argument("--bound", type=float, required=True, help="The bound that you want.")
    parser.add_argument("--delta", type=float, default=0.05, help="Total probability of failure.")
    parser.add_argument("--k", type=float, default=0.5, help="The share that fit would train on.")
    parser.add_argument(
        "--risk.limit",
        dest="limit",
        type=float,
        help="For a loss that is not 0 or 1: its limit. --error and --bound are then in its units.",
    )
    parser.add_argument(
        "--spread", type=float, help="Its standard deviation. By default the largest possible."
    )
    parser.add_argument("--risk.kind", dest="kind", default="error", help="A built-in risk of fit.")
    given = parser.parse_args(args)
    require(0 <= given.k < 1, f"--k is {given.k}. Give a number in [0, 1).")
    from pbprior.bounds.planning import chance_of_success, examples_needed
    from pbprior.bounds.risks import RISKS

    kinds = RISKS.built_in
    require(given.kind in kinds, f"--risk.kind is {given.kind}. Give one of {', '.join(kinds)}.")
    risk = kinds[given.kind]
    if given.limit is not None or given.spread is not None or not (risk.binary and risk.is_share):
        return _plan_for_amounts(given, risk.is_share)
    terms, lines = (given.error, given.bound, given.delta), {}
    for chance in _CHANCES:
        n = examples_needed(*terms, chance)
        reached, total = (
            math.floor(100 * chance_of_success(n, *terms)),
            math.ceil(n / (1 - given.k)),
        )
        lines[n] = f"{reached:>16}%  {n:>13,}  {total:>13,}"
    print(
        f"chance of success  test examples  {f'at k = {given.k:g}':>13}", *lines.values(), sep="\n"
    )
    print(
        f"That many prove an error of at most {given.bound:g} for a model whose true error is "
        f'{given.error:g}, with --claims "[error]". The test examples are for evaluate. The last '
        "column is the total for fit --certify prior with that one k, and a table needs up to 11% "
        "more for its preprocessing. With the default claims, plan with half the δ. Groups whose "
        "rows err together count as one example each."
    )


def _plan_for_amounts(given: Namespace, is_share: bool) -> None:
    from pbprior.bounds.planning import examples_for_mean

    limit = 1.0 if given.limit is None and is_share else given.limit
    require(
        limit is not None and 0 <= given.error < given.bound < limit < math.inf,
        "Give --risk.limit, the largest loss, with 0 ≤ --error < --bound < --risk.limit.",
    )
    spread = None if given.spread is None else given.spread / limit
    terms = given.error / limit, spread, given.bound / limit, given.delta
    print(f"chance of success  test examples  {f'at k = {given.k:g}':>13}")
    for chance in _CHANCES:
        n = examples_for_mean(*terms, chance)
        print(f"{f'about {chance:.0%}':>17}  {n:>13,}  {math.ceil(n / (1 - given.k)):>13,}")
    widest = " The losses are taken to vary as much as they can. --spread gives far smaller sizes."
    print(
        f"That many prove a mean loss of at most {given.bound:g}, with a limit of {limit:g}, for a "
        f"model whose true mean is {given.error:g}. The test examples are for evaluate, and the "
        "last column is the total for fit --certify prior with that one k. The chances are a "
        f"normal approximation.{widest * (spread is None)}"
    )


def _under(prefix: str, given: Namespace) -> dict:
    return {
        n.removeprefix(prefix): v
        for n, v in vars(given).items()
        if n.startswith(prefix) and v is not None
    }
