"""Torch modules as ONNX: the network, in floats or with 8-bit weights, and the decision."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import torch
from onnxruntime import quantization
from onnxscript import opset20
from torch import Tensor, nn

from pbprior.base.errors import PBPriorError, require
from pbprior.base.tensors import Inputs, tensors
from pbprior.data.examples import Examples, Subset
from pbprior.deploy import program
from pbprior.deploy.served import Decision
from pbprior.networks import forward

_OPSET = 20  # The first with RegexFullMatch.
_CALIBRATED_ON, _BATCH_SIZE = 256, 16


class _Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Inputs) -> Tensor:
        return forward.logits(self.network, inputs)


def in_floats(network: nn.Module, preprocessing: dict[str, Any]) -> onnx.ModelProto:
    """From preprocessed inputs to what `forward.logits` returns."""
    return _converted(program.Program(_Logits(network), preprocessing), "network")


def of_decision(decision: Decision, width: int) -> tuple[onnx.ModelProto, dict[str, Tensor]]:
    """The model, and an example of each of its outputs."""
    module = program.Program(decision, {"inputs": {"shape": [width], "dtype": "float32"}})
    # The optimiser takes a factor near 1 for 1, which would change the label's scale.
    return _converted(module, "decision", optimize=False), decision(torch.zeros(1, width))


def _converted(module: program.Program, name: str, **options: Any) -> onnx.ModelProto:
    options |= {"dynamo": True, "opset_version": _OPSET, "verbose": False}
    options["custom_translation_table"] = {torch.ops.aten.sort.stable: _stable_sort}
    try:
        traced = module.traced(any_batch=True)
        with program.quiet_tracer():
            found: Any = torch.onnx.export(traced, **options)
            model = onnx.compose.add_prefix(found.model_proto, f"pbprior/{name}/")
    except Exception as error:  # Tracing runs the user's code, and fails in many ways.
        raise unconvertible(error) from error
    for node in model.graph.node:
        node.ClearField("metadata_props")  # They hold the paths of the source files.
    model.graph.ClearField("metadata_props")
    return model


def _stable_sort(values: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """torch does not convert it. ONNX's TopK puts the earlier of equal values first."""
    axis: Any = opset20.Constant(value_ints=[dim])
    size = opset20.Gather(opset20.Shape(values), axis)
    return opset20.TopK(values, size, axis=dim, largest=descending)


def unconvertible(error: BaseException) -> PBPriorError:
    while error.__cause__:
        error = error.__cause__
    reason = str(error).strip().partition("\n")[0][:300]
    return PBPriorError(
        f"This network cannot be converted to ONNX: {reason}. Its forward must take any batch "
        "size (use flatten(1), and not squeeze()), must not branch on its inputs' values, and must "
        "use operators that ONNX has. Change that, or export without --format."
    )


def in_8_bits(model: onnx.ModelProto, prior_set: Examples) -> onnx.ModelProto:
    """The scales are static, so that an answer does not depend on the rest of its batch."""
    require(
        len(prior_set) > 0,
        "The 8-bit scales must come from S_k, which is empty at k = 0. Give --format onnx.",
    )
    first = Subset(prior_set, torch.arange(min(len(prior_set), _CALIBRATED_ON)))
    names = [value.name for value in model.graph.input]
    feeds: Iterator[dict[str, Any]] = (
        {name: part.numpy() for name, part in zip(names, tensors(batch.inputs), strict=True)}
        for batch in first.in_order(_BATCH_SIZE)
    )

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, Any] | None:
            return next(feeds, None)

    with TemporaryDirectory() as folder, program.quiet_tracer():
        given, found = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, given)
        try:
            quantization.quantize_static(
                given,
                found,
                Reader(),
                op_types_to_quantize=["Conv", "Gemm", "MatMul"],
                per_channel=True,
                # Full 8-bit products saturate on some processors, which would change the answers.
                reduce_range=True,
                activation_type=quantization.QuantType.QUInt8,
                # Scores with 256 levels would tie, and make a coarse regression.
                extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
            )
        except Exception as error:  # The quantiser raises many kinds.
            raise unconvertible(error) from error
        return onnx.load(found)
