"""Plants each known way to print a false bound in a copy of the code. A test must then fail.

python -m benchmarks.faults
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.planted_faults import FAULTS, Fault
from pbprior.report.text import markdown_table

ROOT = Path(__file__).parents[1]


def first_failure(fault: Fault) -> str | None:
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for folder in ("pbprior", "callbacks", "conf", "tests", "benchmarks", "docs"):
            shutil.copytree(ROOT / folder, copy / folder, symlinks=True)
        shutil.copy(ROOT / "pyproject.toml", copy)
        (copy / fault.file).write_text(fault.planted_in(ROOT), encoding="utf-8")
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-xq",
            "-n0",
            "--tb=line",
            f"tests/{fault.tests}",
        ]
        output = subprocess.run(command, cwd=copy, capture_output=True, text=True).stdout
    # A fault that merely crashes the code proves nothing about the tests.
    crashed = re.search(r"NameError|AttributeError|TypeError|SyntaxError|ImportError", output)
    failed = re.search(r"^(?:FAILED|ERROR) \S*::(\w+)", output, re.MULTILINE)
    return failed[1].replace("_", " ") if failed and not crashed else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="Only the faults whose names hold one of these.")
    words = parser.parse_args().words or [""]
    rows = []
    for fault in (fault for fault in FAULTS if any(word in fault.name for word in words)):
        rows.append([fault.name, first_failure(fault) or "NOT CAUGHT"])
        print(*rows[-1], sep=": ", file=sys.stderr)
    print(markdown_table(("fault", "first test to fail"), rows))
    return int(any(row[1] == "NOT CAUGHT" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
