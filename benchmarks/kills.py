"""Kills real runs at random moments, resumes them, and compares the certificates byte for byte.

python -m benchmarks.kills --kills 20
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from pbprior.__main__ import main as pbprior_main
from pbprior.report.text import markdown_table

# Every kind of stage and of state: dropout, batch norm, augmentation, a schedule, an ensemble.
_FIT = (
    "fit --data.limit 2000 --ks [0.25,0.5] --network SmallCNN --network.stages [[4],[8]] "
    "--sgd.augment.shift 1 --sgd.schedule one-cycle --sgd.target_error null "
    "--trainer.max_epochs 8 --prior.kind ensemble --prior.members 2 --prior.epochs 8 "
    "--posterior.steps 30 --monte_carlo.max_trials 6000 --trainer.accelerator cpu"
)
_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)


def fit(folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Path(os.devnull).open("w") as nowhere:
        sys.stdout = sys.stderr = nowhere
        sys.exit(pbprior_main([*_FIT.split(), "--run_dir", str(folder), "--resume"]))


def start(folder: Path) -> tuple[Any, float]:
    """Returns once the run has its folder, since a kill before that tests nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["pbprior.cli.lightning"]
    )  # The imports take longer than the run.
    process = context.Process(target=fit, args=(folder,))
    process.start()
    while not (folder / "checkpoints").exists() and process.is_alive():
        time.sleep(0.005)
    return process, time.time()


def finish(folder: Path) -> tuple[bytes, float]:
    process, began = start(folder)
    process.join()
    if process.exitcode:
        raise RuntimeError(f"The run in {folder} ended with status {process.exitcode}.")
    certificate = folder / "certificate.json"
    return certificate.read_bytes(), certificate.stat().st_mtime - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    moments, rows = random.Random(args.seed), list[list[str]]()
    with tempfile.TemporaryDirectory() as scratch:
        expected, duration = finish(Path(scratch, "unbroken"))
        while len(rows) < args.kills:
            folder, number = Path(tempfile.mkdtemp(dir=scratch)), _SIGNALS[len(rows) % 3]
            process, _ = start(folder)
            time.sleep(moment := moments.uniform(0, duration))
            if process.is_alive():
                os.kill(process.pid, number)
            process.join()
            status = process.exitcode
            if (folder / "certificate.json").exists():  # Too late, so it does not count.
                continue
            stored = sorted(folder.glob("*/*.ckpt"), key=lambda path: path.stat().st_mtime)
            outcome = "same" if status and finish(folder)[0] == expected else "DIFFERENT"
            last = stored[-1].stem if stored else "none"
            rows.append([number.name, f"{moment:.1f}", str(status), last, outcome])
    print(markdown_table(("signal", "seconds", "status", "last checkpoint", "certificate"), rows))
    return int(any(row[-1] != "same" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
