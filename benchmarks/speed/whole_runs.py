"""Whole commands, from start-up to report: their time and their peak memory."""

import json
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.speed.measures import Bench, Measure, dense_network, plain_epoch, seconds
from pbprior.data.readers import published

# A child's peak starts at its parent's size, so a small process stands between us and the run.
_REPORT_PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=2)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Outcome:
    seconds: float
    peak_bytes: int
    bound: float


def paper(bench: Bench) -> Iterator[Measure]:
    def epoch() -> float:
        return seconds(lambda: plain_epoch(dense_network(600), inputs, labels, 100))

    inputs, labels = bench.tensors
    epochs, runs = [], []
    for _ in range(bench.repeats):
        before = epoch()
        runs.append(fit("--config", "paper", "--data.root", str(bench.folder / "mnist")))
        epochs.append(statistics.median([before, epoch(), epoch()]))
    yield Measure(
        "The whole paper run ÷ plain epoch",
        [run.seconds / epoch for run, epoch in zip(runs, epochs, strict=True)],
        f"{statistics.median(run.seconds for run in runs):.0f} s and "
        f"{statistics.median(epochs):.1f} s, bound {runs[0].bound:.4f}",
    )
    yield Measure("Its peak memory, in GB", [run.peak_bytes / 1e9 for run in runs])


def ten_times_the_examples(bench: Bench) -> Iterator[Measure]:
    options = ["--ks", "[0.5]", "--trainer.max_epochs", "1", "--sgd.target_error", "null"]
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(copies)) for copies in (1, 10)]
        sizes = [_write_shifted_copies(bench, folder, int(folder.name)) for folder in folders]
        pairs = [
            [fit(*options, "--data.source", str(folder)) for folder in folders]
            for _ in range(bench.repeats)
        ]
    small, large = pairs[0]
    yield Measure(
        "600,000 ÷ 60,000 examples: time",
        [large.seconds / small.seconds for small, large in pairs],
        f"{large.seconds:.0f} s and {small.seconds:.0f} s",
    )
    yield Measure(
        "600,000 − 60,000 examples: peak memory ÷ bytes of data",
        [(large.peak_bytes - small.peak_bytes) / (sizes[1] - sizes[0]) for small, large in pairs],
        f"{(large.peak_bytes - small.peak_bytes) / 1e6:.0f} MB and "
        f"{(sizes[1] - sizes[0]) / 1e6:.0f} MB",
    )


def _write_shifted_copies(bench: Bench, folder: Path, copies: int) -> int:
    """Only for timing: shifted copies are not independent, so their bound means nothing."""
    inputs, labels = bench.tensors
    images = (inputs[:, 0] * 255).round().byte().numpy()
    shifted = [np.roll(images, (copy // 3, copy % 3), (1, 2)) for copy in range(copies)]
    arrays = np.concatenate(shifted), np.tile(labels.byte().numpy(), copies)
    folder.mkdir()
    for name, array in zip(published.TRAIN, arrays, strict=True):
        header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
        (folder / name).write_bytes(header + array.tobytes())
    return sum(array.nbytes for array in arrays)


def fit(*options: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        fit = [sys.executable, "-m", "pbprior", "fit", *options, "--run_dir", folder]
        start = time.perf_counter()
        peak = subprocess.check_output([sys.executable, "-c", _REPORT_PEAK, *fit])
        elapsed = time.perf_counter() - start
        bound = json.loads(Path(folder, "certificate.json").read_bytes())["bound"]
    return Outcome(elapsed, int(peak) * (1 if sys.platform == "darwin" else 1024), bound)
