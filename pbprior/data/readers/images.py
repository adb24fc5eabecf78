"""Images of any size and colour mode, and folders of them."""

import hashlib
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from pbprior.base.devices import full_precision
from pbprior.base.errors import PBPriorError, note, require
from pbprior.base.progress import tracking
from pbprior.data.examples import Examples, Source, Tensors
from pbprior.data.groups import Identifier, Layout, group_numbers, require_enough, stem_of
from pbprior.data.labels import DECLARED_BY_THE_DATA, classes_to_learn, numbered
from pbprior.data.readers.backbone import Backbone, FeatureCache
from pbprior.data.reading import Reading
from pbprior.data.split import Shuffle
from pbprior.data.workers import Workers

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp"}
SUFFIXES |= {".tif", ".tiff", ".pgm", ".ppm"}
_UNDECODED = {".heic", ".heif", ".avif", ".jxl", ".dcm", ".svg", ".dng", ".cr2", ".nef", ".arw"}
MOST_IMAGES, MOST_PIXELS = 2_000_000, 89_000_000
KEPT_BYTES = 2**31
_DEFAULT_SIZE = 32
_BATCH_SIZE, _CACHED_TOGETHER = 32, 512
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")
_CAMERA_DATE = re.compile(r".*(19|20)\d\d-?[01]\d-?[0-3]\d.*")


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
    size: int = _DEFAULT_SIZE
    _kept: Tensor | None = field(default=None, init=False)

    def resized(self, size: int) -> "ImageFiles":
        return ImageFiles(self.images, self.labels, size)

    def part(self, rows: slice) -> "ImageFiles":
        return ImageFiles(self.images[rows], self.labels[rows], self.size)

    def inputs(self, positions: Tensor) -> Tensor:
        return self._pixels(positions).float().div_(255)

    def decoded(self, workers: int, keep: bool = False) -> Iterator[Tensor]:
        """All inputs, in batches. With `keep`, they stay in memory as bytes, if those fit."""
        keep = keep and len(self) * 3 * self.size**2 <= KEPT_BYTES
        kept = torch.empty(len(self) * keep, 3, self.size, self.size, dtype=torch.uint8)
        batches = torch.arange(len(self)).split(_BATCH_SIZE)
        for positions, pixels in zip(batches, Workers(self._pixels, workers)(batches), strict=True):
            if keep:
                kept[positions] = pixels
            yield pixels.float().div_(255)
        self._kept = kept if keep else None

    def _pixels(self, positions: Tensor) -> Tensor:
        if self._kept is not None:
            return self._kept[positions]
        size = self.size, self.size
        return torch.stack([decode(self.images[n], size) for n in positions.tolist()])

    def identity(self, positions: Tensor) -> Tensor:
        """Hashes of the files, since decoders differ in their last bits."""
        images = (self.images[position] for position in positions.tolist())
        contents = (x.read_bytes() if isinstance(x, Path) else x.tobytes() for x in images)
        return torch.tensor([list(hashlib.sha256(c).digest()) for c in contents], dtype=torch.uint8)


def image_source(
    name: str,
    parts: list[ImageFiles],
    classes: tuple[str, ...],
    reading: Reading,
    groups: np.ndarray | None = None,
) -> Source:
    """Pixels, or a backbone's features. `parts` are the training images and any test images."""
    backbone = None
    if reading.backbone:
        backbone = Backbone(reading.backbone, reading.features or "stages", reading.image_size)
    size = backbone.image_size if backbone else reading.image_size or _DEFAULT_SIZE
    parts = [part.resized(size) for part in parts]
    preprocessing: dict[str, Any] = {"kind": "images", "size": size}
    examples: list[Examples] = list(parts)
    set_aside = 0
    if backbone is None:
        for part in parts:  # So that a corrupt image is found now, and not after training.
            with tracking("checking images", len(part), reading.show_progress) as advance:
                for images in part.decoded(reading.workers, keep=True):
                    advance(len(images))
    else:
        features = [features_of(part, backbone, reading) for part in parts]
        fitted = {"name": reading.backbone, "timm": version("timm"), **backbone.identity()}
        fitted |= {"features": backbone.features, "mean": 0.0, "spread": 1.0}
        if backbone.features == "stages":
            leading = Shuffle.of(reading, groups).leading_slice(len(parts[0]))
            fitted |= _scaling(features[0][leading], backbone.widths)
            set_aside = len(leading)
        preprocessing["backbone"] = fitted
        examples = [standardised(*pair, fitted) for pair in zip(parts, features, strict=True)]
    test = examples[1] if len(examples) > 1 else None
    return Source(name, examples[0], test, classes, preprocessing, set_aside, groups=groups)


def _scaling(features: Tensor, widths: list[int]) -> dict[str, list[float]]:
    """One spread for each stage: a rarely active feature would otherwise be blown up."""
    stages = (features - features.mean(0)).split(widths, dim=1)
    spread = np.repeat([stage.std().item() or 1.0 for stage in stages], widths).tolist()
    return {"mean": features.mean(0).tolist(), "spread": spread}


def standardised(files: ImageFiles, features: Tensor, fitted: dict[str, Any]) -> Examples:
    values = (features - torch.tensor(fitted["mean"])) / torch.tensor(fitted["spread"])
    return Tensors(values, files.labels, files.identity(torch.arange(len(files))))


def features_of(files: ImageFiles, backbone: Backbone, reading: Reading) -> Tensor:
    device = torch.device(reading.device)
    backbone.to(device)

    def computed(part: ImageFiles) -> Tensor:
        with full_precision(device):
            return torch.cat([backbone(x.to(device)).cpu() for x in part.decoded(reading.workers)])

    cache = None
    if reading.cache:
        shape = getattr(files.images, "shape", ())[1:]  # An array's bytes do not show it.
        cache = FeatureCache(reading.cache, backbone, (reading.backbone, files.size, shape))
    features = []
    with tracking("features", len(files), reading.show_progress) as advance:
        for start in range(0, len(files), _CACHED_TOGETHER):
            part = files.part(slice(start, start + _CACHED_TOGETHER))
            if cache:
                hashes = part.identity(torch.arange(len(part)))
                features.append(cache.get(hashes, partial(computed, part)))
            else:
                features.append(computed(part))
            advance(len(part))
    return torch.cat(features)


# A folder of images, with one folder for each class.


def load(folder: Path, reading: Reading) -> Source:
    folders = _train_and_test(folder)
    listings = [_listing(part, reading.as_is) for part in folders]
    paths, labels = listings[0]
    require_enough(len(paths), limit=reading.limit)
    classes = classes_to_learn(Counter(labels), f"The folder {folder}", reading.spelling)
    parts = [
        ImageFiles(files, torch.from_numpy(numbered(names, classes, "The test folder")))
        for files, names in listings
    ]
    units = _units(paths, folders[0])
    require(
        reading.group in (None, *units),
        f"data.group is {reading.group}. For images, give folder, for the folders inside a class, "
        "or name, for the start of a file's name.",
    )
    groups, identifiers = None, []
    if reading.group:
        groups = group_numbers(units[reading.group], len(paths), reading.spelling)
    else:
        for way, names in units.items():
            # Counted within a class, since each may number its files from 0.
            count = len(set(zip(labels, names, strict=True)))
            # Some data sets only repeat the class in a folder's or a file's name.
            if max(7, 2 * len(classes)) < count <= 0.9 * len(paths):
                identifiers.append(Identifier(way, count, kind="images'"))
    source = image_source(folder.resolve().name, parts, classes, reading, groups)
    layout = Layout(identifiers=tuple(identifiers))
    return replace(source, assumptions=(DECLARED_BY_THE_DATA,), layout=layout)


def _units(paths: list[Path], folder: Path) -> dict[str, list[str]]:
    """The two ways in which a path may name an image's patient, video or product."""
    inside_class = [path.relative_to(folder).parts[1:] for path in paths]
    folders = [parts[0] if len(parts) > 1 else "" for parts in inside_class]

    def count_if_shared(names: list[str]) -> int:
        count = len(set(zip((path.parent for path in paths), names, strict=True)))
        return count if count <= 0.9 * len(paths) else 0

    before_last_number = [stem_of(path.name) for path in paths]
    with_first_number = [re.sub(r"(?<=\d)\D.*", "", path.name) for path in paths]
    stems = max(before_last_number, with_first_number, key=count_if_shared)
    stems = [_CAMERA_DATE.sub("", stem) for stem in stems]  # A date names no unit.
    return {
        way: [name or str(path) for name, path in zip(names, paths, strict=True)]
        for way, names in (("folder", folders), ("name", stems))
    }


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def _train_and_test(folder: Path) -> list[Path]:
    """The folder itself, or its train and test folders. A class may be called "train" too."""
    inside = {path.name.lower(): path for path in _subfolders(folder)}
    train = inside.get("train") or inside.get("training")
    if train is None or not _subfolders(train):
        nested = [{path.name for path in _subfolders(inner)} for inner in inside.values()]
        require(
            len(nested) < 2 or len(set.intersection(*nested)) < 2,
            f"The folders in {folder} have the same folders inside, so they look like splits and "
            "not classes. Name them train and test, or give one of them as the source.",
        )
        return [folder]
    tests = [inside[name] for name in _TEST_NAMES if name in inside and _subfolders(inside[name])]
    return [train, *tests[:1]]


def _listing(folder: Path, as_is: bool) -> tuple[list[Path], list[str]]:
    """The images, and the name of each one's class. With `as_is`, no other file is refused."""
    paths, names = [], []
    strays = [path for path in visible(folder) if path.is_file()]
    for class_folder in _subfolders(folder):
        images, others = find_images(class_folder)
        unread = None if as_is else next(filter(is_image, others), None)
        require(
            unread is None,
            f"{unread} is an image of a kind that is not read, and the bound would leave such "
            f"images out. Convert or rename it to one of {', '.join(sorted(SUFFIXES))}.",
        )
        paths += images
        names += [class_folder.name] * len(images)
        strays += others
        require(len(paths) <= MOST_IMAGES, f"{folder} has over {MOST_IMAGES:,} images. Use a part.")
    require(
        len(paths) > 0,
        f"{folder} has no folders with images. Put each class in a folder of its own, "
        f"as files that end in {', '.join(sorted(SUFFIXES))}.",
    )
    if strays:
        first = strays[0].relative_to(folder).as_posix()
        note(f"Skipped {len(strays)} files that are not images of a class, such as {first}.")
    return paths, names
