"""Feeding a run's examples to an ONNX file, in the raw form that a server would give it."""

import time
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbprior.base.errors import PBPriorError, require
from pbprior.base.files import leaves
from pbprior.base.progress import tracking
from pbprior.base.tensors import Inputs, tensors
from pbprior.bounds.rates import INVALID
from pbprior.bounds.risks import Risk
from pbprior.bounds.rules import Rule
from pbprior.data.examples import Examples, raw_cells


def require_installed(*packages: str) -> None:
    for package in packages:
        require(
            find_spec(package) is not None,
            f'ONNX files need {package}. In the pbprior folder, run: pip install ".[onnx]"',
        )


def has_image_bytes(preprocessing: dict[str, Any]) -> bool:
    return preprocessing["kind"] == "images" or preprocessing.get("pixels", False)


def without_backbone(preprocessing: dict[str, Any]) -> dict[str, Any]:
    """For reading the inputs of model.onnx, which has the backbone inside."""
    return {name: value for name, value in preprocessing.items() if name != "backbone"}


class Raw(Examples):
    def __init__(self, examples: Examples) -> None:
        self._examples, self.labels, self.lengths = examples, examples.labels, examples.lengths

    def inputs(self, positions: Tensor) -> Inputs:
        return self._examples.raw(positions)

    def identity(self, positions: Tensor) -> Inputs:
        """So that the same rows count as repeats as in the run."""
        return self._examples.identity(positions)


class Session:
    def __init__(self, model: bytes, preprocessing: dict[str, Any]) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._preprocessing = preprocessing
        self._batch_size = 32 if has_image_bytes(preprocessing) else 500

    def run(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """`inputs` are a batch of `Raw` examples."""
        names = [output.name.rstrip("_") for output in self._session.get_outputs()]
        feed = self._feed(inputs)
        for given in self._session.get_inputs():  # Files of format 3 take floats, and not doubles.
            if dtype := {"tensor(float)": np.float32, "tensor(double)": float}.get(given.type):
                feed[given.name] = feed[given.name].astype(dtype, copy=False)
        starts = range(0, len(next(iter(feed.values()))), self._batch_size)
        parts = ({n: v[at : at + self._batch_size] for n, v in feed.items()} for at in starts)
        try:
            found = [self._session.run(None, part) for part in parts]
        except Exception as error:  # The runtime's errors have no base class of their own.
            raise PBPriorError(
                f"ONNX Runtime cannot run this network on these inputs ({str(error)[:300]}). Use "
                "an export in another format."
            ) from error
        return dict(zip(names, map(np.concatenate, zip(*found, strict=True)), strict=True))

    def outputs(self, examples: Examples, title: str | None = None) -> dict[str, np.ndarray]:
        found = []
        with tracking(title or "", len(examples), bool(title)) as advance:
            for batch in examples.in_order():
                found.append(self.run(batch.inputs))
                advance(len(batch.labels))
        return {name: np.concatenate([part[name] for part in found]) for name in found[0]}

    def examples_per_second(self, examples: Examples) -> float:
        batch, seconds = next(examples.in_order(self._batch_size)), []
        for _ in range(4):
            start = time.perf_counter()
            self.run(batch.inputs)
            seconds.append(time.perf_counter() - start)
        return float(f"{len(batch.labels) / min(seconds):.2g}")

    def _feed(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """Only the order of the tensors counts, since a tuple of one may come unpacked."""
        stored = self._preprocessing
        if "columns" in stored:
            pairs = zip(stored["columns"], tensors(inputs), strict=True)
            return {column["name"]: raw_cells(values) for column, values in pairs}
        if has_image_bytes(stored):
            return {"images": (255 * inputs).round().byte().permute(0, 2, 3, 1).numpy()}
        if "names" in stored:
            return dict(zip(stored["names"], inputs.numpy().T, strict=True))
        return dict(zip(leaves(stored["inputs"]), map(Tensor.numpy, tensors(inputs)), strict=True))


def decoded(outputs: dict[str, np.ndarray], risk: Risk, rule: Rule | None) -> dict[str, np.ndarray]:
    """The file's outputs, with each class as its place, as a `Decision` gives them."""
    if risk.labels != "class":
        return outputs
    places, rest = {name: place for place, name in enumerate(risk.classes)}, INVALID
    if rule and not rule.covers:
        above, rest = rule.sides(len(places))
        places = places if above is None else {risk.classes[above]: above}
    place_of = np.vectorize(places.get, otypes=[int])
    named = outputs.keys() & {"prediction", "top_k"}
    return outputs | {name: place_of(outputs[name], rest) for name in named}
