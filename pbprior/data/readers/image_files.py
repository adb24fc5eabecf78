"""Image files of any size and colour mode, decoded a batch at a time."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from pbprior.base.errors import PBPriorError, note
from pbprior.data.examples import Examples
from pbprior.data.workers import mapped

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp"}
SUFFIXES |= {".tif", ".tiff", ".pgm", ".ppm"}
_UNDECODED = {".heic", ".heif", ".avif", ".jxl", ".dcm", ".svg", ".dng", ".cr2", ".nef", ".arw"}
MOST_PIXELS = 89_000_000
KEPT_BYTES = 2**31
_BATCH_SIZE = 32


def visible(folder: Path) -> list[Path]:
    """Sorted as text. `Path`s ignore case on Windows, which would give another split there."""
    found = (p for p in folder.iterdir() if not p.name.startswith(".") and p.name != "__MACOSX")
    return sorted(found, key=lambda path: path.name)


def find_images(folder: Path) -> tuple[list[Path], list[Path]]:
    """The images under `folder` in a fixed order, and the other visible files."""
    images, strays = [], []
    for path in visible(folder):
        if path.is_dir():
            inner_images, inner_strays = find_images(path)
            images += inner_images
            strays += inner_strays
        else:
            (images if path.suffix.lower() in SUFFIXES else strays).append(path)
    return images, strays


def is_image(path: Path) -> bool:
    """Whatever its name, and also in the usual formats that Pillow cannot decode."""
    try:
        with Image.open(path):
            return True
    except (OSError, ValueError, Image.DecompressionBombError):
        return path.suffix.lower() in _UNDECODED


def decode(path: Path | np.ndarray, size: tuple[int, int], grey: bool = False) -> Tensor:
    """Upright bytes, channels first, stretched to (width, height)."""
    opened: Any = Image.open if isinstance(path, Path) else Image.fromarray
    try:
        with warnings.catch_warnings(), opened(path) as file:
            warnings.simplefilter("ignore")
            if file.width * file.height > MOST_PIXELS:
                raise ValueError(f"it has more than {MOST_PIXELS:,} pixels")
            upright = ImageOps.exif_transpose(file)
        image = _rgb(upright)
        pixels = np.array(
            (image.convert("L") if grey else image).resize(size, Image.Resampling.BICUBIC)
        )
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise PBPriorError(
            f"Cannot read the image {path}: {error}. Remove or replace it."
        ) from error
    return torch.from_numpy(np.atleast_3d(pixels)).permute(2, 0, 1)


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":  # Pillow would clip these to bytes, not scale them.
        values = np.nan_to_num(np.asarray(image, dtype=float))
        white = 65535 if image.mode.startswith("I;16") or values.max() > 255 else 255
        white = 1 if image.mode == "F" and values.max() <= 1 else white
        if 0 < values.max() < white / 12:
            note(
                f"Some images have more than 8 bits, and come out nearly black with white at "
                f"{white}. New images are read alike. Stretch them all for a tighter bound."
            )
        image = Image.fromarray((values * 255 / white).clip(0, 255).round().astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


@dataclass(eq=False)
class ImageFiles(Examples):
    """`images` are paths, or one array of RGB bytes with the channels last."""

    images: Sequence[Path] | np.ndarray
    labels: Tensor
    size: int = 32
    _kept: list[Tensor] = field(default_factory=list, init=False)

    def resized(self, size: int) -> "ImageFiles":
        return ImageFiles(self.images, self.labels, size)

    def part(self, rows: slice) -> "ImageFiles":
        return ImageFiles(self.images[rows], self.labels[rows], self.size)

    def inputs(self, positions: Tensor) -> Tensor:
        return self._pixels(positions).float().div_(255)

    def decoded(self, workers: int, keep: bool = False) -> Iterator[Tensor]:
        """All inputs, in batches. With `keep`, they stay in memory as bytes, if those fit."""
        keep = keep and len(self) * 3 * self.size**2 <= KEPT_BYTES
        kept: list[Tensor] = []
        for pixels in mapped(self._pixels, torch.arange(len(self)).split(_BATCH_SIZE), workers):
            kept += pixels.clone().unbind() if keep else ()  # Shared memory holds a file open.
            yield pixels.float().div_(255)
        self._kept = kept

    def _pixels(self, positions: Tensor) -> Tensor:
        kept, size = self._kept, (self.size, self.size)
        return torch.stack(
            [kept[n] if kept else decode(self.images[n], size) for n in positions.tolist()]
        )

    def identity(self, positions: Tensor) -> Tensor:
        """Hashes of the files, since decoders differ in their last bits."""
        images = (self.images[position] for position in positions.tolist())
        contents = (x.read_bytes() if isinstance(x, Path) else x.tobytes() for x in images)
        return torch.tensor([list(hashlib.sha256(c).digest()) for c in contents], dtype=torch.uint8)
