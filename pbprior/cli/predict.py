"""`pbprior predict`. It needs torch, and neither Lightning nor its parser."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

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

    from pbprior.base.files import write_whole
    from pbprior.data.reading import Reading
    from pbprior.deploy.predict import opened
    from pbprior.run_folder import RunFolder

    network = opened(RunFolder(given.model_dir.expanduser()), given.network, given.init_args)
    options = {name: getattr(given, name) for name in OF_NEW_ROWS}
    reading = Reading(**options, show_progress=given.progress)
    table, rows = network.table(
        given.input.expanduser(), reading, bool(given.probabilities), given.unfamiliar
    )
    if output is None:
        sys.stdout.write(table)
    else:
        write_whole(output, table.encode())
        print(f"{rows:,} predictions are in {output}.", file=sys.stderr)
