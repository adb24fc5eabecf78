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
from pbprior.cli.parser import PBPriorCLI
from pbprior.method.stages import Stages
from pbprior.posterior.certifier import RowCertifier
from pbprior.report.certificate import Certificate
from pbprior.training.trainers import Trainers

_STAGES = {
    "SGD": (Stages, "snapshot"),
    "priors": (Stages, "build_prior"),
    "posteriors": (Trainers, "fit_posterior"),
    "pilots": (RowCertifier, "choose"),
    "Monte Carlo": (Trainers, "validate"),
    "single networks": (Stages, "single_networks"),
}


def of_the_paper_run(bench: Bench) -> Iterator[Measure]:
    for graphs in bench.graph_settings:
        runs = [_timed_run(bench, graphs) for _ in range(bench.repeats)]
        for name in runs[0][0]:
            title = f"Seconds of the paper run{' with cuda_graphs' * graphs}: {name}"
            note = f"bound {runs[0][1]:.4f}" if name == "all" else ""
            yield Measure(title, [spent[name] for spent, _ in runs], note)


def _timed_run(bench: Bench, graphs: bool) -> tuple[dict[str, float], float]:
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
        PBPriorCLI(["fit", *options, f"--cuda_graphs={str(graphs).lower()}"]).run_command()
        whole = now() - start
        bound = Certificate.from_json(Path(folder, "certificate.json").read_text()).best.bound
    rest = whole - sum(spent.values())
    return {**spent, "reading, checks and report": rest, "all": whole}, bound
