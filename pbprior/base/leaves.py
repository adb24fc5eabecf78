"""The names of a network's input tensors, which model.onnx and the report share."""

from typing import Any


def leaves(spec: dict[str, Any], name: str = "") -> dict[str, Any]:
    """The spec of each tensor of the inputs, in order, under its name."""
    if "dict" not in spec and "tuple" not in spec:
        return {name or "inputs": spec}
    parts = spec["dict"].items() if "dict" in spec else enumerate(spec["tuple"])
    stem = f"{name}." if name else "" if "dict" in spec else "inputs."
    inner = (leaves(part, f"{stem}{key}") for key, part in parts)
    return {key: value for found in inner for key, value in found.items()}
