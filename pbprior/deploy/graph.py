"""An ONNX model that is put together from single nodes and from converted modules."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

Shape = Sequence[int | str]


class Graph:
    """Values are known by their names. Any other argument of a node becomes a constant."""

    def __init__(self, like: ModelProto) -> None:
        self._model = ModelProto(ir_version=like.ir_version, opset_import=like.opset_import)
        self._graph = self._model.graph
        self._graph.name = "pbprior"

    def __call__(self, operator: str, *arguments: Any, output: str = "", **attributes: Any) -> str:
        names = [a if isinstance(a, str) else self._constant(a) for a in arguments]
        output = output or f"pbprior/{operator}/{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, value: Any) -> str:
        name = f"pbprior/constant/{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def cast(self, value: str, dtype: Any) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def side_by_side(self, columns: Sequence[str]) -> str:
        return self("Concat", *(self("Unsqueeze", column, [1]) for column in columns), axis=1)

    def input(self, name: str, dtype: Any, shape: Shape = ()) -> str:
        self._graph.input.append(_described(name, dtype, shape))
        return name

    def through(self, model: ModelProto, inputs: Sequence[str]) -> list[str]:
        """The outputs of `model`, whose names must have a prefix of their own."""
        for given, taken in zip(inputs, model.graph.input, strict=True):
            self("Identity", given, output=taken.name)
        self._graph.node.extend(model.graph.node)
        self._graph.initializer.extend(model.graph.initializer)
        self._graph.value_info.extend(model.graph.value_info)
        self._model.functions.extend(model.functions)
        return [value.name for value in model.graph.output]

    def output(self, name: str, value: str, dtype: Any, shape: Shape = ()) -> None:
        while any(name == given.name for given in self._graph.input):  # A column has that name.
            name += "_"
        self("Identity", value, output=name)
        self._graph.output.append(_described(name, dtype, shape))

    def serialised(self, **metadata: str) -> bytes:
        helper.set_model_props(self._model, metadata)
        return self._model.SerializeToString()


def _described(name: str, dtype: Any, shape: Shape) -> Any:
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, kind, ["rows", *shape])
