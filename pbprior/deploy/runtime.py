"""Runs an ONNX file on a run's examples, in the raw form that a server would give it."""

import time
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbprior.base.errors import PBPriorError, require
from pbprior.base.progress import tracking
from pbprior.base.tensors import Inputs, tensors
from pbprior.bounds.rates import INVALID
from pbprior.bounds.risks import Risk
from pbprior.bounds.rules import Rule
from pbprior.data.examples import Examples, raw_cells
from pbprior.deploy.served import has_image_bytes

Arrays = dict[str, np.ndarray]
_FLOATS = {"tensor(float)": np.float32, "tensor(double)": np.float64}


def require_installed(*packages: str) -> None:
    for package in packages:
        require(
            find_spec(package) is not None,
            f'ONNX files need {package}. In the pbprior folder, run: pip install ".[onnx]"',
        )


def without_backbone(preprocessing: dict[str, Any]) -> dict[str, Any]:
    """For reading the inputs of model.onnx, which has the backbone inside."""
    return {name: value for name, value in preprocessing.items() if name != "backbone"}


class Raw(Examples):
    """The same examples, whose inputs are a table's cells before they are encoded."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples
        self.labels = examples.labels
        self.lengths = examples.lengths

    def inputs(self, positions: Tensor) -> Inputs:
        return self._examples.raw(positions)

    def identity(self, positions: Tensor) -> Inputs:
        """So that the same rows count as repeats as in the run."""
        return self._examples.identity(positions)


class Session:
    """An ONNX file in ONNX Runtime's CPU provider."""

    def __init__(self, model: bytes, preprocessing: dict[str, Any]) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._preprocessing = preprocessing
        self._batch_size = 32 if has_image_bytes(preprocessing) else 500

    def feed(self, inputs: Inputs) -> Arrays:
        """A batch of `Raw` examples, under the names and in the types that the file declares."""
        if "columns" in self._preprocessing:
            arrays = [raw_cells(column) for column in tensors(inputs)]
        elif has_image_bytes(self._preprocessing):
            arrays = [(255 * inputs).round().byte().permute(0, 2, 3, 1).numpy()]
        elif "names" in self._preprocessing:
            arrays = list(inputs.numpy().T)
        else:
            arrays = [tensor.numpy() for tensor in tensors(inputs)]
        return {
            declared.name: array.astype(_FLOATS.get(declared.type, array.dtype), copy=False)
            for declared, array in zip(self._session.get_inputs(), arrays, strict=True)
        }

    def run(self, inputs: Inputs) -> Arrays:
        """The outputs for a batch of `Raw` examples."""
        feed = self.feed(inputs)
        rows = len(next(iter(feed.values())))
        parts = []
        for start in range(0, rows, self._batch_size):
            part = {name: array[start : start + self._batch_size] for name, array in feed.items()}
            try:
                parts.append(self._session.run(None, part))
            except Exception as error:  # The runtime's errors have no base class of their own.
                raise PBPriorError(
                    f"ONNX Runtime cannot run this network on these inputs ({str(error)[:300]}). "
                    "Use an export in another format."
                ) from error
        return {
            output.name.rstrip("_"): np.concatenate([part[place] for part in parts])
            for place, output in enumerate(self._session.get_outputs())
        }

    def answers(
        self, examples: Examples, risk: Risk, rule: Rule | None, title: str | None = None
    ) -> Arrays:
        """The outputs of model.onnx, with each class as its place, as a `Decision` gives them."""
        parts = []
        with tracking(title or "", len(examples), bool(title)) as advance:
            for batch in Raw(examples).in_order():
                parts.append(self.run(batch.inputs))
                advance(len(batch.labels))
        outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if risk.labels == "class":
            for name in outputs.keys() & {"prediction", "top_k"}:
                outputs[name] = _places(outputs[name], risk, rule)
        return outputs

    def examples_per_second(self, examples: Examples) -> float:
        batch = next(Raw(examples).in_order(self._batch_size))
        seconds = []
        for _ in range(4):
            start = time.perf_counter()
            self.run(batch.inputs)
            seconds.append(time.perf_counter() - start)
        return float(f"{len(batch.labels) / min(seconds):.2g}")


def _places(names: np.ndarray, risk: Risk, rule: Rule | None) -> np.ndarray:
    places = {name: place for place, name in enumerate(risk.classes)}
    otherwise = INVALID
    if rule and not rule.covers:
        above, otherwise = rule.sides(len(places))
        if above is not None:
            places = {risk.classes[above]: above}
    return np.vectorize(places.get, otypes=[int])(names, otherwise)
