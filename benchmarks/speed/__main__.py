"""Measures docs/speed.md's table. Run it on a quiet machine.

python -m benchmarks.speed --data FOLDER --json speed.json
"""

import argparse
import json
import os
import platform
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.speed import certification, commands, stages, training, whole_runs
from benchmarks.speed.measures import Bench
from pbprior.report.text import markdown_table

PARTS = {
    "dense": certification.dense,
    "cnn": certification.cnn,
    "transformer": certification.transformer,
    "posterior": training.posterior_step,
    "sgd": training.sgd_stage,
    "paper": whole_runs.paper,
    "scale": whole_runs.ten_times_the_examples,
    "passes": certification.in_forward_passes,
    "stages": stages.of_the_paper_run,
    "start": commands.start_up,
    "tables": commands.large_tables,
}
ON_A_GPU = ["passes", "posterior", "sgd", "stages"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(PARTS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--data", type=Path, default=Path("data"), help="It holds mnist/.")
    parser.add_argument("--runs", type=Path, default=Path("runs/results"), help="For mnist-cnn.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="Write the JSON here, and not to stdout.")
    args = parser.parse_args()
    possible = ON_A_GPU if args.device == "cuda" else list(PARTS)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("There is no GPU here. Leave out --device.")
    if not set(args.only or ()) <= set(possible):
        parser.error(f"On a GPU, the parts are {', '.join(possible)}.")
    bench = Bench(args.data, args.runs, args.repeats, torch.device(args.device))
    measures = [measure for name in args.only or possible for measure in PARTS[name](bench)]
    print(markdown_table(("measure", "median", "range", "note"), [m.cells() for m in measures]))
    machine = {
        "processor": torch.cuda.get_device_name() if args.device == "cuda" else platform.machine(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    record = json.dumps(machine | {"measures": [asdict(m) for m in measures]}, indent=2)
    if args.json:
        args.json.write_text(record + "\n")
    else:
        print(record)


if __name__ == "__main__":
    main()
