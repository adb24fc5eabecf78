"""`pbprior predict` and `pbprior.load`: a certified network's answers. No Lightning."""

import csv
import io
import json
import re
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import safetensors.torch
from torch import Tensor

from pbprior.base.errors import PBPriorError, as_cell, require
from pbprior.base.files import NETWORK, ONNX, WEIGHTS
from pbprior.bounds.rates import OTHER
from pbprior.bounds.risks import stored_risk
from pbprior.certificate.records import ExportRecord
from pbprior.data import profile
from pbprior.data.examples import Examples
from pbprior.data.readers import new_inputs
from pbprior.data.reading import Reading
from pbprior.deploy import runtime
from pbprior.deploy.export import describe, require_exportable
from pbprior.deploy.served import Served, shown_names
from pbprior.networks.factory import require_signature, stored_network, with_weights
from pbprior.networks.forward import read_outputs
from pbprior.report.certificate import NetworkCertificate
from pbprior.report.sentences import answer_name
from pbprior.run_folder import RunFolder
from pbprior.settings import OF_NEW_ROWS

Unfamiliar = Literal["refuse", "allow"]


def load(folder: str | Path, network: Any = None) -> "CertifiedNetwork":
    """Open an export, or the network that a run would export. Its certificate is verified first.

    Args:
        folder: What `export` wrote, or a finished run.
        network: If the class is not one of pbprior's: an instance, the class, or a function that
            builds one. An instance is left unchanged.

    Raises:
        PBPriorError: A ValueError that names the cause and the remedy.
    """
    return opened(RunFolder(Path(folder).expanduser()), network)


def opened(folder: RunFolder, network: Any, init_args: dict | None = None) -> "CertifiedNetwork":
    record, preprocessing = folder.record, folder.preprocessing()
    if isinstance(record, ExportRecord) and record.conversion:
        runtime.require_installed("onnxruntime")
        content = folder.checked(ONNX, (record.files or {})[ONNX])
        return _ConvertedNetwork(content, preprocessing, NetworkCertificate.of(record))
    spec = (
        folder.read_json(NETWORK)
        if isinstance(record, ExportRecord)
        else folder.config()["network"]
    )
    spec = spec | ({"init_args": init_args} if init_args else {})
    loaded = stored_network(spec, preprocessing, network)
    if isinstance(record, ExportRecord):
        # From the weights, and not from model.pt2, because loading a program can run code.
        with_weights(loaded, safetensors.torch.load(folder.read(WEIGHTS)))
        require_signature(loaded, preprocessing["inputs"], spec.get("signature", []))
    else:
        require_exportable(record, "best")
        measured = record.deployable.best(None)
        record = describe(
            record, measured.origin, measured, folder.load_candidate(measured, loaded)
        )
    return CertifiedNetwork(loaded, preprocessing, NetworkCertificate.of(record))


class CertifiedNetwork:
    """
    Attributes:
        certificate: What is proved about it.
        classes: The classes, or the names of several labels, in the order of the columns of
            `probabilities`.
        module: An `nn.Module` in eval mode, from preprocessed inputs to the certified answer. It
            is the network itself, unless a rule, costs, a top k or the label's scale must follow.
            Then it returns what model.pt2 does, and has the network as `network`. For an ONNX
            export, whose model.onnx gives the answers, it is None.
    """

    def __init__(
        self, network: Any, preprocessing: dict[str, Any], certificate: NetworkCertificate
    ) -> None:
        self.module, self.certificate, self._preprocessing = network, certificate, preprocessing
        self._names = shown_names(preprocessing)
        self._positive = certificate.rule.positive if certificate.rule else None
        self._risk = stored_risk(certificate.risk, self._names)
        self.classes = preprocessing.get("text_labels") or _typed(self._names)
        self._answer = "top_k" if certificate.risk["kind"] == "top_k" else "prediction"
        if network is not None:
            self._served = Served(network, self._risk, certificate.rule)
            self.module = network if self._served.adds_nothing else self._served

    def predict(
        self,
        inputs: Any,
        collate_fn: Any = None,
        *,
        unfamiliar: Unfamiliar = "refuse",
        **options: Any,
    ) -> np.ndarray:
        """Each input's class, by the certified rule. None stands for an abstention.

        For other risks it is a number, a row of the top k classes, or a row of 0s and 1s.

        Args:
            inputs: A DataFrame, an array, a Dataset, a DataLoader, or the path of a file or folder.
            collate_fn: Makes batches of the items of `inputs`, as in `certify`.
            unfamiliar: A batch that plainly is not from the certified distribution is refused.
                With "allow" it is answered, and the certificate says nothing about those answers.
            options: For a table: decimal, encoding, sheet and date_order.
        """
        answers = self._found(self._answer, inputs, collate_fn, unfamiliar, options)
        if self._risk.labels != "class":
            return answers
        if 0 <= answers.min() <= answers.max() < len(self.classes):
            return np.array(self.classes)[answers]
        known = dict(enumerate(self.classes))
        known[OTHER] = answer_name(OTHER, self._names, self._positive)
        return np.vectorize(known.get, otypes=[object])(answers)

    def probabilities(
        self,
        inputs: Any,
        collate_fn: Any = None,
        *,
        unfamiliar: Unfamiliar = "refuse",
        **options: Any,
    ) -> np.ndarray:
        """A row for each input. The certificate does not say that they are calibrated."""
        return self._found("probabilities", inputs, collate_fn, unfamiliar, options).astype(
            np.float32
        )

    def intervals(
        self,
        inputs: Any,
        collate_fn: Any = None,
        *,
        unfamiliar: Unfamiliar = "refuse",
        **options: Any,
    ) -> np.ndarray:
        """For a regression with a coverage: a row with each input's lower and upper end."""
        self._require("lower")
        ends = self._decided(
            self._read(inputs, collate_fn, unfamiliar, options), ["lower", "upper"]
        )
        return np.stack(list(ends.values()), axis=1)

    def sets(
        self,
        inputs: Any,
        collate_fn: Any = None,
        *,
        unfamiliar: Unfamiliar = "refuse",
        **options: Any,
    ) -> list[list[Any]]:
        """For a classifier with a coverage: each input's classes. There may be none."""
        held = self._found("set", inputs, collate_fn, unfamiliar, options)
        return [list(compress(self.classes, row)) for row in held]

    def table(
        self, path: Path, reading: Reading, probabilities: bool, unfamiliar: Unfamiliar = "refuse"
    ) -> tuple[str, int]:
        """The answers for a file as CSV, and their number."""
        rule, names = self.certificate.rule, [self._answer, *["probabilities"] * probabilities]
        if rule and rule.covers:
            names += ["set"] if rule.covers == "set" else ["lower", "upper"]
        self._require(*names)
        examples, places = new_inputs.read(path, self._preprocessing, reading)
        self._require_familiar(examples, unfamiliar)
        found = self._decided(examples, names, "predicting" if reading.show_progress else None)
        columns = [("input", [as_cell(str(p)) for p in places]), *self._columns(found)]
        chances = found["probabilities"].astype(np.float32).T if probabilities else ()
        for name, column in zip(self._names, chances, strict=False):
            columns.append((f"probability of {name}", [f"{p:.6g}" for p in column]))
        table = io.StringIO()
        cells = ([as_cell(title), *column] for title, column in columns)
        csv.writer(table, lineterminator="\n").writerows(zip(*cells, strict=True))
        return table.getvalue(), len(examples)

    def _columns(self, found: dict[str, np.ndarray]) -> list[tuple[str, Any]]:
        answers, names = found[self._answer], self._names
        if self._risk.labels == "flags":
            return list(zip(names, answers.T.tolist(), strict=True))
        if self._risk.labels == "number":
            return [(title, column.tolist()) for title, column in found.items()]
        rows = answers.reshape(len(answers), -1).tolist()
        named = [[answer_name(answer, names, self._positive) for answer in row] for row in rows]
        lists = {"top_k": named} if answers.ndim == 2 else {}
        if "set" in found:
            lists["set"] = [list(compress(names, row)) for row in found["set"]]
        return [("prediction", [as_cell(row[0]) for row in named])] + [
            (title, [json.dumps(row, ensure_ascii=False) for row in column])
            for title, column in lists.items()
        ]

    def __repr__(self) -> str:
        name = ONNX if self.module is None else type(self._served.network).__name__
        return f"{name}, certified. {self.certificate!r}"

    def _read(
        self, inputs: Any, collate: Any, unfamiliar: Unfamiliar, options: dict[str, Any]
    ) -> Examples:
        if unknown := set(options) - set(OF_NEW_ROWS):
            raise PBPriorError(f"There is no option {unknown.pop()}. Use {', '.join(OF_NEW_ROWS)}.")
        require(inputs is not None, "There are no inputs. Give at least one.")
        reading = replace(Reading(), **options)
        examples = new_inputs.read(inputs, self._preprocessing, reading, collate)[0]
        self._require_familiar(examples, unfamiliar)
        return examples

    def _require_familiar(self, examples: Examples, unfamiliar: Unfamiliar) -> None:
        require(
            unfamiliar in get_args(Unfamiliar),
            f"unfamiliar is {unfamiliar!r}. Give refuse or allow.",
        )
        if unfamiliar == "refuse" and (faults := profile.unfamiliar(examples, self._preprocessing)):
            raise PBPriorError(
                f"These inputs are not like those that were certified. {faults} Check their units, "
                "spellings and order. For answers that the certificate does not cover, add "
                '--unfamiliar allow (in Python, unfamiliar="allow").'
            )

    def _require(self, *outputs: str) -> None:
        rule = self.certificate.rule
        for name, kind in (("lower", "interval"), ("set", "set")):
            require(
                name not in outputs or (rule is not None and rule.covers == kind),
                f"This network has no certified {kind}s. With target.coverage, fit gives intervals "
                "for a number and sets for a class.",
            )
        require(
            "probabilities" not in outputs or self._risk.labels != "number",
            "A regression has no probabilities. Leave that option out.",
        )

    def _found(self, output: str, *given: Any) -> np.ndarray:
        self._require(output)
        return self._decided(self._read(*given), [output])[output]

    def _decided(
        self, examples: Examples, outputs: list[str], title: str | None = None
    ) -> dict[str, np.ndarray]:
        def read(logits: Tensor) -> list[Tensor]:
            found = self._served.decision(logits)
            return [found[name] for name in outputs]

        columns = read_outputs(self._served.network, examples, read, title)
        return dict(zip(outputs, columns, strict=True))


class _ConvertedNetwork(CertifiedNetwork):
    """Its certificate is for model.onnx, so that file answers."""

    def __init__(
        self, content: bytes, preprocessing: dict[str, Any], certificate: NetworkCertificate
    ) -> None:
        super().__init__(None, runtime.without_backbone(preprocessing), certificate)
        self._session = runtime.Session(content, preprocessing)

    def _decided(
        self, examples: Examples, outputs: list[str], title: str | None = None
    ) -> dict[str, np.ndarray]:
        served = self._session.outputs(runtime.Raw(examples), title)
        found = runtime.decoded(served, self._risk, self.certificate.rule)
        return {name: found[name] for name in outputs}


def _typed(names: list[str]) -> list[Any]:
    """The class names as booleans, numbers or text, as pandas would read them."""
    if set(names) <= {"false", "true"}:
        return [name == "true" for name in names]
    if all(re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", name) for name in names):
        return list(map(float if any("." in name for name in names) else int, names))
    return names
