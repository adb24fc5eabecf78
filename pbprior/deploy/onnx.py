"""The served module as ONNX, in floats or with 8-bit weights. It needs the extra `onnx`.

torch converts all the arithmetic. The nodes that are written here do what torch cannot: they take
a table's columns by name, turn strings into codes, and turn the answer's code into a string.

The scores are converted before the decision, since the rule's threshold is chosen on them. The
decision is thereby also kept from the optimiser and the quantiser.
"""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch
from onnx import ModelProto, helper, numpy_helper
from onnxruntime import quantization
from onnxscript import opset20
from torch import nn

from pbprior.base.errors import PBPriorError, note
from pbprior.base.files import leaves
from pbprior.bounds.rates import ABSTAINED, INVALID, OTHER
from pbprior.data import cells
from pbprior.data.tables.columns import Column, respellable
from pbprior.deploy import program
from pbprior.deploy.served import Decision, Served, has_image_bytes
from pbprior.report.sentences import answer_name
from pbprior.report.tables import number_form

_OPSET = 20  # The first with RegexFullMatch.
# What the table reader drops anywhere in a cell, and what it takes for a space.
_HIDDEN = r"\x{feff}\x{200b}\x{200e}\x{200f}\x{1a}"
_SPACE = rf"[\s\v\x{{1c}}-\x{{1f}}\x{{85}}\pZ{_HIDDEN}]"


def scoring_model(network: nn.Module, preprocessing: dict[str, Any]) -> ModelProto:
    """From the inputs of model.onnx to one output, `logits`."""
    served = Served(network, preprocessing, decision=None, takes="raw")
    converted = _converted(served, served.spec, "network", any_length=served.any_length)
    model = ModelProto(ir_version=converted.ir_version, opset_import=converted.opset_import)
    model.graph.name = "pbprior"
    graph = _Graph(model, "inputs")
    (logits,) = graph.through(converted, _named_inputs(graph, served.spec, preprocessing))
    graph.output("logits", logits, np.float32, ["outputs"])
    return model


def in_8_bits(scoring: ModelProto, batches: Iterator[dict[str, np.ndarray]]) -> ModelProto:
    """Quantises convolutions and dense layers, which only the network and its backbone have.

    `batches` fix the scales. Those are static, so that no answer depends on the rest of its batch.
    """

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(batches, None)

    with TemporaryDirectory() as folder, program.quiet_tracer(), converting():
        floats, quantised = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(scoring, floats)
        quantization.quantize_static(
            floats,
            quantised,
            Reader(),
            op_types_to_quantize=["Conv", "Gemm", "MatMul"],
            per_channel=True,
            # Full 8-bit products saturate on some processors, which would change the answers.
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            # Scores with 256 levels would tie, and make a coarse regression.
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
        )
        return onnx.load(quantised)


def with_decision(models: Sequence[ModelProto], decision: Decision, width: int) -> list[bytes]:
    """model.onnx for each of these scoring models, whose logits have `width` columns."""
    spec = {"shape": [width], "dtype": "float32"}
    # The optimiser takes a factor near 1 for 1, which would change the label's scale.
    converted = _converted(decision, spec, "decision", optimize=False)
    examples = decision(torch.zeros(1, width))
    files = []
    for scoring in models:
        model = ModelProto()
        model.CopyFrom(scoring)
        graph = _Graph(model, "outputs")
        values = graph.through(converted, [model.graph.output.pop().name])
        for (name, example), value in zip(examples.items(), values, strict=True):
            if decision.risk.labels == "class" and name in ("prediction", "top_k"):
                graph.output(name, _class_names(graph, value, decision), object, example.shape[1:])
            else:
                graph.output(name, value, example.numpy().dtype, example.shape[1:])
        helper.set_model_props(model, {"classes": json.dumps(list(decision.risk.classes))})
        files.append(model.SerializeToString())
    return files


@contextmanager
def converting() -> Iterator[None]:
    """Makes a refusal of any error, since tracing, quantising and loading raise many kinds."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300]
        raise PBPriorError(
            f"This network cannot be converted to ONNX: {reason}. Its forward must take any batch "
            "size (use flatten(1), and not squeeze()), must not branch on its inputs' values, and "
            "must use operators that ONNX has. Change that, or export without --format."
        ) from error


def _converted(
    module: nn.Module,
    spec: dict[str, Any],
    prefix: str,
    *,
    any_length: bool = False,
    optimize: bool = True,
) -> ModelProto:
    with converting(), program.quiet_tracer():
        exported: Any = torch.onnx.export(
            program.traced(module, spec, any_length=any_length),
            dynamo=True,
            opset_version=_OPSET,
            optimize=optimize,
            verbose=False,
            custom_translation_table={torch.ops.aten.sort.stable: _stable_sort},
        )
        model = onnx.compose.add_prefix(exported.model_proto, f"pbprior/{prefix}/")
    for part in (model.graph, *model.graph.node):
        part.ClearField("metadata_props")  # They hold the paths of the source files.
    return model


def _stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """torch does not convert it. ONNX's TopK puts the earlier of equal values first."""
    axis: Any = opset20.Constant(value_ints=[dim])
    size = opset20.Gather(opset20.Shape(values), axis)
    return opset20.TopK(values, size, axis=dim, largest=descending)


class _Graph:
    """Adds to `model`. A value is known by its name, and any other argument becomes a constant."""

    def __init__(self, model: ModelProto, prefix: str) -> None:
        self._model = model
        self._graph = model.graph
        self._prefix = f"pbprior/{prefix}"

    def node(self, operator: str, *arguments: Any, output: str = "", **attributes: Any) -> str:
        names = [given if isinstance(given, str) else self._constant(given) for given in arguments]
        output = output or f"{self._prefix}/{operator}/{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        name = f"{self._prefix}/constant/{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def through(self, inner: ModelProto, inputs: Sequence[str]) -> list[str]:
        """The outputs of `inner`, whose names must have a prefix of their own."""
        for given, taken in zip(inputs, inner.graph.input, strict=True):
            self.node("Identity", given, output=taken.name)
        self._graph.node.extend(inner.graph.node)
        self._graph.initializer.extend(inner.graph.initializer)
        self._graph.value_info.extend(inner.graph.value_info)
        self._model.functions.extend(inner.functions)
        return [value.name for value in inner.graph.output]

    def input(self, name: str, dtype: Any, shape: Sequence[int | str] = ()) -> str:
        self._graph.input.append(_batch_of(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Sequence[int | str]) -> None:
        while any(name == given.name for given in self._graph.input):  # A column has that name.
            name += "_"
        self.node("Identity", value, output=name)
        self._graph.output.append(_batch_of(name, dtype, shape))


def _batch_of(name: str, dtype: Any, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, ["rows", *shape])


def _named_inputs(graph: _Graph, spec: dict[str, Any], preprocessing: dict[str, Any]) -> list[str]:
    """Declares the file's inputs, and returns them in the form `spec` of the served module."""
    if "columns" in preprocessing:
        decimal = preprocessing.get("decimal", "point")
        columns = [_column(graph, column, decimal) for column in preprocessing["columns"]]
    elif has_image_bytes(preprocessing):
        return [graph.input("images", spec["dtype"], spec["shape"])]
    elif "names" in preprocessing:
        columns = [graph.input(name, spec["dtype"]) for name in preprocessing["names"]]
    else:
        inputs = []
        for name, leaf in leaves(spec).items():
            free = [f"{name} {axis + 1}" for axis in range(len(leaf["shape"]))]
            shape = free if "collated" in preprocessing else leaf["shape"]
            inputs.append(graph.input(name, leaf["dtype"], shape))
        return inputs
    upright = [graph.node("Unsqueeze", column, [1]) for column in columns]
    return [graph.node("Concat", *upright, axis=1)]


def _column(graph: _Graph, column: Column, decimal: str) -> str:
    """A column as doubles. A category becomes its place in the column's list, or −1."""
    if "categories" not in column:
        if form := number_form(column):
            note(f"model.onnx takes the column {column['name']} as {form}.")
        return graph.input(column["name"], np.float64)
    texts = graph.input(column["name"], object)
    codes: Any = -1.0
    for code, pattern in enumerate(_patterns(column, decimal)):
        matches = graph.node("RegexFullMatch", texts, pattern=pattern)
        codes = graph.node("Where", matches, float(code), codes)
    return codes


def _class_names(graph: _Graph, codes: str, decision: Decision) -> str:
    classes = list(decision.risk.classes)
    positive = decision.rule.positive if decision.rule else None
    # A spare output of the network is no class. Gather counts the codes below 0 from the end.
    spare = len(classes)
    listed = [*range(len(classes)), spare, OTHER, ABSTAINED, INVALID]
    names = np.array([answer_name(code, classes, positive) for code in listed], object)
    return graph.node("Gather", names, graph.node("Min", codes, spare))


def _patterns(column: Column, decimal: str) -> Iterator[str]:
    """For each category, an RE2 pattern of the usual spellings that the table reader takes for it.

    Any other spelling counts as an unknown category, in the recount too.
    """
    respelled = respellable(column)
    for name in column["categories"]:
        spellings = _as_text(name, any_case=name in respelled.values())
        spellings += _as_number(name, decimal, is_code=column.get("code", False))
        for digit, truth in (("0", "false"), ("1", "true")):
            if name == truth == respelled.get(digit):
                spellings += [digit, *_as_number(digit, decimal, is_code=False)]
        yield f"{_SPACE}*(?:{'|'.join(spellings)}){_SPACE}*"


def _as_text(name: str, any_case: bool) -> list[str]:
    if name in ("", "true", "false"):
        words = [name] if name else sorted(cells.MISSING)
        return [f"(?i:{_literal(word)})" for word in words]
    forms = sorted({name, unicodedata.normalize("NFD", name)})
    spellings = [f"{_SPACE}+".join(map(_literal, form.split(" "))) for form in forms]
    if any_case:
        return [rf"(?i:{form.removesuffix(_literal('.'))}\.?)" for form in spellings]
    return spellings


def _as_number(name: str, decimal: str, is_code: bool) -> list[str]:
    """With trailing zeros, with a mark for thousands, and for a code with leading zeros."""
    if not re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e-\d+)?", name):
        return []
    whole, _, fraction = f"{Decimal(name):f}".partition(".")
    mark, thousands = (",", r"\.") if decimal == "comma" else (r"\.", ",")
    spellings = [f"{whole}{mark}{fraction or 0}0*"]
    if not fraction and 1000 <= abs(int(whole)) < 10**6:
        spellings.append(f"{whole[:-3]}{thousands}{whole[-3:]}")
    if not fraction and is_code:
        spellings.append(f"0*{whole}")
    return spellings


def _literal(text: str) -> str:
    signs = (c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)
    return f"[{_HIDDEN}]*".join(signs)
