"""`pbprior predict`: an exported network's answers, as CSV."""

import csv
import io
import re
from pathlib import Path

import safetensors.torch

from pbprior.base.files import NETWORK, WEIGHTS
from pbprior.certificates.records import ExportRecord
from pbprior.compute.signature import require_signature
from pbprior.data.readers import new_inputs
from pbprior.data.reading import Reading
from pbprior.errors import require
from pbprior.gaussian.counting import scored_answers
from pbprior.networks.building import stored_network, with_weights
from pbprior.report.review import answer_name
from pbprior.storage.run_folder import RunFolder


def predict(model_dir: Path, path: Path, network: str | None, reading: Reading) -> tuple[str, int]:
    """The table, and its number of rows. `network` is a class that the user has named."""
    folder = RunFolder(model_dir)
    require(
        (model_dir / WEIGHTS).is_file() and isinstance(folder.record, ExportRecord),
        f"{model_dir} has no {WEIGHTS}. Give a folder that pbprior export wrote.",
    )
    # From the weights, and not from model.pt2, because loading a program can run code.
    preprocessing, spec = folder.preprocessing(), folder.read_json(NETWORK)
    loaded = stored_network(spec, preprocessing, network)
    with_weights(loaded, safetensors.torch.load(folder.read(WEIGHTS)))
    require_signature(loaded, preprocessing["inputs"], spec.get("signature", []))

    examples, places = new_inputs.read(path, preprocessing, reading)
    rule, classes = getattr(folder.record, "rule", None), preprocessing["classes"]
    positive, title = (
        rule.positive if rule else None,
        "predicting" if reading.show_progress else None,
    )
    answers, scores = scored_answers(loaded, examples, positive, title)
    answers = rule.apply(answers, scores, len(classes)) if rule else answers

    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n")
    writer.writerow(["input", "prediction"])
    for place, answer in zip(places, answers.tolist(), strict=True):
        writer.writerow([_as_text(str(place)), _as_text(answer_name(answer, classes, positive))])
    return table.getvalue(), len(answers)


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_number = re.fullmatch(r"-\d+(\.\d+)?", cell)
    return f"'{cell}" if re.match(r"\s*[=+\-@]|[\t\r]", cell) and not is_number else cell
