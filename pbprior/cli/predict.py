"""`pbprior predict`. It needs torch, and neither Lightning nor its parser."""

import json
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

from pbprior.base.errors import require
from pbprior.cli.options import Parser, add_table_options, flag, or_null
from pbprior.settings import OF_NEW_ROWS


def predict(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    add("--model_dir", type=Path, required=True, help="What export wrote, or a finished run.")
    add("--input", type=Path, required=True, help="A table, an npz file, an image or a folder.")
    add("--output", type=or_null, help="A new CSV file. By default, stdout.")
    add("--probabilities", type=flag, nargs="?", const=True, help="Add a column for each class.")
    add(
        "--unfamiliar",
        choices=["refuse", "allow"],
        default="refuse",
        help="For a batch that plainly is not like the certified data, as with an empty column.",
    )
    add("--network", type=or_null, help="The import path of the network's class, if it is yours.")
    add(
        "--init_args", type=json.loads, help="Its arguments as JSON, if the run did not store them."
    )
    add_table_options(parser)
    add("--data.date_order", dest="date_order", choices=["dmy", "mdy"], help="As in fit.")
    add("--progress", type=flag, default=True, help="Show progress bars.")
    given = parser.parse_args(args)
    output = given.output and Path(given.output).expanduser()
    require(not (output and output.exists()), f"{output} already exists. Give a new --output.")
    require(isinstance(given.init_args, dict | None), 'Give --init_args as {"name": value}.')

    from pbprior.base.files import writing_whole
    from pbprior.data.reading import Reading
    from pbprior.deploy.predict import opened
    from pbprior.run_folder import RunFolder

    network = opened(RunFolder(given.model_dir.expanduser()), given.network, given.init_args)
    options = {name: getattr(given, name) for name in OF_NEW_ROWS}
    reading = Reading(**options, show_progress=given.progress)
    write = partial(
        network.write_table,
        given.input.expanduser(),
        reading=reading,
        probabilities=bool(given.probabilities),
        unfamiliar=given.unfamiliar,
    )
    if output:
        with writing_whole(output, mode="w", encoding="utf-8", newline="") as file:
            rows = write(file)
        print(f"{rows:,} predictions are in {output}.", file=sys.stderr)
    else:  # Through a file, so that a refusal at the last row prints no answer.
        with TemporaryFile("w+", encoding="utf-8", newline="") as file:
            write(file)
            file.seek(0)
            shutil.copyfileobj(file, sys.stdout)
