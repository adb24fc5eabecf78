"""Where the time of a whole run goes, once everything is imported."""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.speed.measures import Bench, Measure, now
from pbprior import fit
from pbprior.cli.lightning import PBPriorCLI
from pbprior.posterior import single_networks
from pbprior.posterior.certifier import RowCertifier
from pbprior.posterior.fast import FastPosteriorModule
from pbprior.report.certificate import Certificate

_STAGES = {
    "SGD": (fit, "train_on_all"),
    "priors": (fit, "build_prior"),
    "posteriors": (FastPosteriorModule, "take_steps"),
    "pilots": (RowCertifier, "choose"),
    "Monte Carlo": (FastPosteriorModule, "counted"),
    "drawn networks": (single_networks, "of_draw"),
    "priors' networks": (single_networks, "of_prior"),
}


def of_the_paper_run(bench: Bench) -> Iterator[Measure]:
    runs = [_timed_run(bench) for _ in range(bench.repeats)]
    for name in runs[0][0]:
        note = f"bound {runs[0][1]:.4f}" if name == "all" else ""
        yield Measure(f"Seconds of the paper run: {name}", [spent[name] for spent, _ in runs], note)


def _timed_run(bench: Bench) -> tuple[dict[str, float], float]:
    spent: dict[str, float] = defaultdict(float)

    def timed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start, result = now(), method(*args, **kwargs)
            spent[name] += now() - start
            return result

        return call

    with ExitStack() as stack:
        for name, (owner, method) in _STAGES.items():
            stack.enter_context(
                mock.patch.object(owner, method, timed(name, getattr(owner, method)))
            )
        stack.enter_context(redirect_stdout(sys.stderr))
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        options = ["--config=paper", f"--data.root={bench.folder / 'mnist'}", f"--run_dir={folder}"]
        options += [f"--trainer.accelerator={bench.device.type}", "--trainer.devices=1"]
        start = now()
        PBPriorCLI(["fit", *options]).run_command()
        whole = now() - start
        bound = Certificate.from_json(Path(folder, "certificate.json").read_text()).best.bound
    rest = whole - sum(spent.values())
    return {**spent, "reading, checks and report": rest, "all": whole}, bound
