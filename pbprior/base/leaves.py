"""The names of a network's input tensors, which model.onnx and the report share."""

from typing import Any


def leaves(spec: dict[str, Any], inputs: Any = None, name: str = "") -> dict[str, Any]:
    """Each tensor of the inputs under its name, or with no inputs its spec."""
    if "dict" not in spec and "tuple" not in spec:
        return {name or "inputs": spec if inputs is None else inputs}
    parts = spec["dict"].items() if "dict" in spec else enumerate(spec["tuple"])
    stem = f"{name}." if name else "" if "dict" in spec else "inputs."
    inner = (leaves(part, inputs and inputs[key], f"{stem}{key}") for key, part in parts)
    return {key: value for found in inner for key, value in found.items()}
