"""Plants each known way to print a false bound. The test that it names must then fail.

python -m benchmarks.faults
"""

import argparse
import contextlib
import io
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from textwrap import shorten
from typing import Any

import pytest

from benchmarks.planted_faults import FAULTS
from pbprior.base.errors import PBPriorError
from pbprior.report.text import markdown_table

TESTS = Path(__file__).parents[1] / "tests"
# A fault that merely crashes the code proves nothing about the tests.
_NOTICED = (AssertionError, pytest.fail.Exception, PBPriorError)
_PRELOADED = ["benchmarks.planted_faults", "pbprior.cli.lightning", "torch._dynamo"]
_QUICK = [
    "n counts the prior's examples",
    "Batch-norm statistics are those of w_T",
    "A user's recipe may read later examples",
    "A copy of the network may reach the original",
    "A stored number is repeated without being verified",
    "Draws repeat across passes",
    "The Monte Carlo error is ignored",
    "k is optimised and not paid for",
    "Repeats are counted as independent examples",
]


class FirstFailure:
    """A pytest plugin."""

    error: BaseException | None = None

    def pytest_exception_interact(self, call: Any) -> None:
        self.error = self.error or call.excinfo.value


def outcome(names: list[str], planted: bool) -> tuple[str, str]:
    """Of the tests that these faults name, and the failure: if it is unexpected, in full."""
    tests = dict.fromkeys(f"{TESTS}/{FAULTS[name].test}" for name in names)
    options = ["-xq", "-n0", "-m=", "--tb=short", "-p", "no:cacheprovider"]
    options += [f"--fault={name}" for name in names if planted]
    first = FirstFailure()
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        code = pytest.main([*options, *tests], plugins=[first])
    if planted and isinstance(first.error, _NOTICED):
        return "caught", shorten(f"{type(first.error).__name__}: {first.error}", 120)
    return "passed" if code == pytest.ExitCode.OK else "failed otherwise", output.getvalue()


def in_new_process(names: list[str], planted: bool) -> tuple[str, str]:
    """Each is forked from one server, so torch is imported only once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(outcome, names, planted).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="Only the faults whose names hold one of these.")
    parser.add_argument("--quick", action="store_true", help="Only one fault of each kind.")
    args = parser.parse_args()
    words = _QUICK if args.quick else args.words or [""]
    names = [name for name in FAULTS if any(word in name for word in words)]
    if not names:
        parser.error("No fault has such a name.")
    found, output = in_new_process(names, planted=False)
    if found != "passed":
        print(output, "The tests must pass without a fault.", sep="\n", file=sys.stderr)
        return 1
    rows = []
    for name in names:
        found, output = in_new_process([name], planted=True)
        rows.append([name, FAULTS[name].test, "yes" if found == "caught" else f"NO, it {found}"])
        print(f"{name}: {found}. {output}", file=sys.stderr)
    caught = sum(row[-1] == "yes" for row in rows)
    print(markdown_table(("fault", "test", "caught"), rows), f"\n{caught} of {len(rows)} caught.")
    return int(caught < len(rows))


if __name__ == "__main__":
    sys.exit(main())
