"""Arrays of any usual kind, as tensors."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pbprior.base.errors import PBPriorError, require
from pbprior.base.tensors import Inputs, count, tensors
from pbprior.data.examples import Examples, Tensors


def is_frame(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "columns")


def as_inputs(values: Any) -> Inputs:
    """Tensors on the CPU, with floats as float32 and signed integers as int64."""
    if isinstance(values, Mapping):
        return {key: as_inputs(value) for key, value in sorted(values.items())}
    if isinstance(values, tuple):
        return tuple(as_inputs(value) for value in values)
    if type(values).__module__.startswith("PIL."):
        from torchvision.transforms.functional import to_tensor

        values = to_tensor(values)
    try:
        tensor = values if isinstance(values, Tensor) else torch.from_numpy(_native(values))
    except (TypeError, ValueError) as error:
        raise PBPriorError(
            f"The inputs must be arrays of numbers, of one shape ({error}). For texts, or for "
            "sequences of several lengths, give a collate_fn."
        ) from error
    tensor = tensor.detach().cpu().to_dense().as_subclass(Tensor)
    if tensor.is_floating_point():
        return tensor.float()
    return tensor if tensor.dtype in (torch.bool, torch.uint8) else tensor.long()


def _native(values: Any) -> np.ndarray:
    array = np.asarray(values.toarray() if _is_sparse(values) else values)
    if array.dtype == object:  # From a DataFrame with columns of several types.
        array = array.astype(float)
    return np.array(array, dtype=array.dtype.newbyteorder("="), order="C")


def _is_sparse(values: Any) -> bool:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(values)


def unlabelled(values: Any) -> Examples:
    """Examples with these inputs, and 0 for every label."""
    if _is_sparse(values):
        return _Sparse(values)
    inputs = as_inputs(values)
    sizes = {len(tensor) if tensor.dim() else 0 for tensor in tensors(inputs)}
    require(
        len(sizes) == 1 and 0 not in sizes,
        f"The inputs have {sorted(sizes)} rows. Give at least one, and as many in each array.",
    )
    require_finite(inputs, torch.arange(count(inputs)))
    return Tensors(inputs, torch.zeros(count(inputs), dtype=torch.long))


class _Sparse(Examples):
    """Made dense a batch at a time."""

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix.tocsr().astype(np.float32)
        self.labels = torch.zeros(matrix.shape[0], dtype=torch.long)
        require(
            bool(np.isfinite(self.matrix.data).all()),
            "The sparse matrix has infinite or NaN values. Replace them with finite constants.",
        )

    def inputs(self, positions: Tensor) -> Tensor:
        return torch.from_numpy(self.matrix[positions.numpy()].toarray())


def require_finite(inputs: Inputs, positions: Tensor) -> None:
    for tensor in tensors(inputs):
        bad = positions[~tensor.isfinite().reshape(len(tensor), -1).all(1)]
        require(
            len(bad) == 0,
            f"Example {bad[:1].tolist()} has an infinite or NaN input, and so do {len(bad) - 1} "
            "others. Replace those values with finite constants.",
        )
