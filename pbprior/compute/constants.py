"""Tensors that are too small or too regular to hold anything learned."""

from typing import Any

import torch
from torch import Tensor

_CHANNELS, _TYPED, _SHORTEST = 4, 32, 4


def is_constant(array: Any) -> bool:
    """For a buffer: is it a few numbers, such as the channels' means or a filter, or a formula?"""
    values = _without_repeats(array)
    # Higher whole numbers may be a choice among many columns.
    is_list = _is_typed(values) and (values.is_floating_point() or bool((values <= _TYPED).all()))
    return values.numel() <= _CHANNELS or is_list or _is_formula(values) or _is_offsets(values)


def is_untouched(parameter: Tensor) -> bool:
    """Is it typed numbers or a formula? A step of training would have left it neither."""
    return _is_typed(parameter) or (parameter.numel() > 1 and _is_formula(parameter))


def is_selection(array: Any) -> bool:
    """Is it a list of indices, or a mask of 0 and one other value?"""
    values = _without_repeats(array)
    is_list = values.dim() == 1 and not values.is_floating_point()
    return is_list or len(values[values != 0].unique()) <= 1


def _is_typed(values: Tensor) -> bool:
    """Is it a short list of numbers that have at most four digits?"""
    if values.numel() > _TYPED or values.is_complex():
        return False
    rounded = [float(f"{value:.4g}") for value in values.flatten().tolist()]
    return torch.equal(values.flatten(), values.new_tensor(rounded))


def _is_formula(array: Any) -> bool:
    """One value throughout, a mask or bias by distance, or positions and their encodings."""
    values = _without_repeats(array).double().nan_to_num(0, 1e30, -1e30)
    if values.numel() <= 1 or torch.equal(values, torch.arange(len(values)).double()):
        return True
    is_matrix = values.dim() > 1 and min(values.shape[-2:]) >= _SHORTEST - 1
    if is_matrix and torch.equal(values[..., 1:, 1:], values[..., :-1, :-1]):
        return True
    axes = (axis for axis, size in enumerate(values.shape) if size >= _SHORTEST)
    return any(_are_waves(values.movedim(axis, -1)) for axis in axes)


def _is_offsets(values: Tensor) -> bool:
    """Does it number the offsets between pairs of places, as attention over an image does?"""
    is_table = values.dtype == torch.long and values.dim() == 2 and len(set(values.shape)) == 1
    return is_table and len(values.diagonal().unique()) == 1


def _are_waves(lines: Tensor) -> bool:
    """Sinusoids, straight lines and geometric series all have x[i − 1] + x[i + 1] = a·x[i]."""
    middle, sides = lines[..., 1:-1], lines[..., :-2] + lines[..., 2:]
    a = (middle * sides).sum(-1, True) / middle.square().sum(-1, True).clamp(min=1e-300)
    # The rounding error of an angle in float32 grows with its position.
    rounding = 1e-6 * torch.arange(8, 8 + middle.size(-1)) * lines.abs().amax(-1, True)
    return bool(((sides - a * middle).abs() <= rounding).all())


def _without_repeats(array: Any) -> Tensor:
    values = (array if isinstance(array, Tensor) else torch.tensor(array.copy())).detach().cpu()
    values = torch.view_as_real(values) if values.is_complex() else values.to_dense()
    for axis in range(values.dim() if values.numel() else 0):
        if (values == values.narrow(axis, 0, 1)).all():
            values = values.narrow(axis, 0, 1)
    return values.squeeze()
