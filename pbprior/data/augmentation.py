"""Random changes to a training batch: our affine ones, or a user's torchvision transform."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional

from pbprior.base.errors import PBPriorError, note, require
from pbprior.base.generators import seeded
from pbprior.base.tensors import Inputs, each, split, tensors
from pbprior.settings import AugmentSettings

Conversion = Callable[[Any], Any]
_MIXING = ("MixUp", "CutMix")


def augment(images: Tensor, settings: AugmentSettings) -> Tensor:
    """An affine change of its own for each image. torchvision would share one across the batch."""
    if settings == AugmentSettings():
        return images
    require(
        isinstance(images, Tensor) and images.dim() == 4,
        "sgd.augment needs images of shape (channels, height, width). Turn it off for this data.",
    )
    count, _, height, width = images.shape
    device = images.device
    with torch.autocast(device.type, enabled=False):  # Half precision would blur the grid.
        turn, zoom, coin = torch.rand(3, count, device=device) * 2 - 1
        # Whole pixels, so that a shift alone does not blur.
        right, down = torch.randint(-settings.shift, settings.shift + 1, (2, count), device=device)
        angle, size = turn * math.radians(settings.rotate), 1 + zoom * settings.scale
        cos, sin = size * angle.cos(), size * angle.sin()
        mirror = torch.where((coin < 0) & settings.flip, -1.0, 1.0)
        x_row = (cos * mirror, -sin * height / width, right * 2 / width)
        y_row = (sin * mirror * width / height, cos, down * 2 / height)
        matrices = torch.stack(x_row + y_row, dim=1).view(count, 2, 3)
        grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
        return functional.grid_sample(images, grid, align_corners=False)


class Transform:
    """Each example gets its own random change. MixUp and CutMix get the batch and its labels."""

    def __init__(self, transform: Any) -> None:
        self.transform = transform
        self._before: Conversion | None = None
        is_mixed_sequence = type(transform).__name__ == "Compose" and _has(transform, _MIXING)
        self._stages = list(map(Transform, transform.transforms)) if is_mixed_sequence else []
        if _has(transform, ("Normalize",)) and not is_mixed_sequence:
            note(
                "The augmentation normalises, so training sees other values than the certified "
                "network, which takes the inputs as you gave them. For a lower bound, normalise in "
                "forward or in the Dataset."
            )

    def __call__(self, inputs: Inputs, labels: Tensor) -> tuple[Inputs, Tensor]:
        if self._stages:
            for stage in self._stages:
                inputs, labels = stage(inputs, labels)
            return inputs, labels
        if _has(self.transform, _MIXING):
            return self.transform(inputs, labels)
        examples = [each(lambda tensor: tensor[0].clone(), one) for one in split(inputs, 1)]
        before = self._before = self._before or self._form_for(examples[0])
        changed = [self.transform(before(example)) for example in examples]
        if isinstance(inputs, Tensor):
            return torch.stack([_like(inputs, example) for example in changed]), labels
        stacked = map(torch.stack, zip(*map(tensors, changed), strict=True))
        return each(lambda _: next(stacked), inputs), labels

    def _form_for(self, example: Any) -> Conversion:
        """Some transforms take only bytes, and some only PIL images."""
        forms: list[Conversion] = [_as_given]  # No lambdas, since a spawned worker is sent one.
        if isinstance(example, Tensor) and example.dtype == torch.uint8:
            forms += [_as_picture]
        elif _in_unit_range(example):
            forms += [_as_bytes, _as_picture]
        errors = []
        for form in forms:
            try:
                with seeded(0):  # Often enough to meet a random transform's every branch.
                    tried = [self.transform(form(each(Tensor.clone, example))) for _ in range(50)]
            except Exception as error:  # The user's own code, so anything can be raised.
                errors.append(error)
                continue
            if _in_unit_range(example) is False and all(map(_in_unit_range, tried)):
                note(
                    "The augmentation clips your inputs to [0, 1], so training sees other values "
                    "than the certified network. For a lower bound, give inputs in [0, 1], and "
                    "normalise in forward."
                )
            return form
        raise PBPriorError(
            f"The augmentation fails on one input ({errors[0]!r}). It gets each input as the "
            "network would, without the batch dimension."
        ) from errors[0]


def _in_unit_range(value: Any) -> bool | None:
    """None for anything but a tensor of floats."""
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return bool(0 <= value.min() <= value.max() <= 1) if is_float else None


def _has(transform: Any, names: tuple[str, ...]) -> bool:
    inner = getattr(transform, "transforms", ())
    return type(transform).__name__ in names or any(_has(part, names) for part in inner)


def _as_bytes(image: Tensor) -> Tensor:
    return image.mul(255).round().clamp(0, 255).byte()


def _as_given(example: Any) -> Any:
    return example


def _as_picture(image: Tensor) -> Any:
    from torchvision.transforms import functional

    return functional.to_pil_image(image if image.dtype == torch.uint8 else _as_bytes(image))


def _like(batch: Tensor, changed: Any) -> Tensor:
    from torchvision.transforms import functional

    if isinstance(changed, np.ndarray):
        changed = torch.from_numpy(changed.copy())  # A flipped view has negative strides.
    elif isinstance(changed, Image):
        changed = functional.pil_to_tensor(changed)
    require(
        isinstance(changed, Tensor),
        f"The augmentation returns a {type(changed).__name__}. Let augment return a tensor, an "
        "array or a PIL image.",
    )
    if batch.dtype == torch.uint8 and _in_unit_range(changed):  # As after ToTensor.
        changed = _as_bytes(changed)
    scaled = changed / 255 if changed.dtype == torch.uint8 != batch.dtype else changed
    return scaled.as_subclass(Tensor).to(batch)
