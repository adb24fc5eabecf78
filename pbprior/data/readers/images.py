"""Image files of any size and colour mode, decoded a batch at a time."""

import hashlib
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from filelock import FileLock
from PIL import Image, ImageOps
from safetensors import SafetensorError
from torch import Tensor

from pbprior.base.devices import full_precision
from pbprior.base.errors import PBPriorError, note, require
from pbprior.base.files import write_whole
from pbprior.base.progress import tracking
from pbprior.base.tensors import same_signature
from pbprior.data import labels as labelling
from pbprior.data.examples import Examples, Source, Tensors
from pbprior.data.groups import Layout, Unit, group_numbers, stem_of
from pbprior.data.orders import mapped
from pbprior.data.readers.backbone import Backbone
from pbprior.data.reading import Reading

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


_DEFAULT_SIZE, _CACHED_TOGETHER = 32, 512


def image_source(
    name: str, parts: list[ImageFiles], classes: tuple[str, ...], reading: Reading
) -> Source:
    """`parts` are the training images and any test images, at any size."""
    backbone = None
    if reading.backbone:
        backbone = Backbone(reading.backbone, reading.features or "stages", reading.image_size)
    size = backbone.image_size if backbone else reading.image_size or _DEFAULT_SIZE
    parts = [part.resized(size) for part in parts]
    source = Source(name, parts[0], None, classes, {"kind": "images", "size": size})
    inputs: list[Examples] = list(parts)
    if backbone is None:
        for part in parts:  # So that a corrupt image is found now, and not after training.
            with tracking("checking images", len(part), reading.show_progress) as advance:
                for images in part.decoded(reading.workers, keep=True):
                    advance(len(images))
    else:
        features = [features_of(part, backbone, reading) for part in parts]
        fitted = {"name": reading.backbone, "timm": version("timm"), **backbone.identity()}
        if backbone.features == "stages":
            leading = reading.shuffle.leading_slice(len(parts[0]))
            fitted |= _scaling(features[0][leading], backbone.widths)
            source = replace(source, set_aside=len(leading))
        else:
            fitted |= {"mean": 0.0, "spread": 1.0, "features": backbone.features}
        source.preprocessing["backbone"] = fitted
        inputs = [standardised(*pair, fitted) for pair in zip(parts, features, strict=True)]
    return replace(source, train=inputs[0], test=inputs[1] if inputs[1:] else None)


def _scaling(features: Tensor, widths: list[int]) -> dict[str, list[float]]:
    """One spread for each stage: a rarely active feature would otherwise be blown up."""
    stages = (features - features.mean(0)).split(widths, dim=1)
    spread = [value for s in stages for value in [s.std().item() or 1.0] * s.size(1)]
    return {"mean": features.mean(0).tolist(), "spread": spread}


def standardised(files: ImageFiles, features: Tensor, fitted: dict[str, Any]) -> Examples:
    values = (features - torch.tensor(fitted["mean"])) / torch.tensor(fitted["spread"])
    return Tensors(values, files.labels, files.identity(torch.arange(len(files))))


def features_of(files: ImageFiles, backbone: Backbone, reading: Reading) -> Tensor:
    device = reading.device or torch.device("cpu")
    backbone.to(device)

    def computed(part: ImageFiles) -> Tensor:
        with full_precision(device):
            return torch.cat([backbone(x.to(device)).cpu() for x in part.decoded(reading.workers)])

    code = [version(name) for name in ("timm", "pillow", "pbprior")]
    shape = getattr(files.images, "shape", ())[1:]  # An array's bytes do not show it.
    given = reading.backbone, backbone.sha256, backbone.features, files.size, shape
    terms = repr((*given, *code, device.type)).encode()
    signature = backbone.identity()["signature"] if reading.cache else []
    features = []
    with tracking("features", len(files), reading.show_progress) as advance:
        for start in range(0, len(files), _CACHED_TOGETHER):
            part = files.part(slice(start, start + _CACHED_TOGETHER))
            features.append(
                _cached(computed, part, terms, signature, reading.cache)
                if reading.cache
                else computed(part)
            )
            advance(len(part))
    return torch.cat(features)


def _cached(
    compute: Callable[[ImageFiles], Tensor],
    part: ImageFiles,
    terms: bytes,
    signature: list[float],
    cache: str,
) -> Tensor:
    """A file is named by the hash of its images and weights. The signature stands for the code."""
    folder = Path(cache).expanduser()
    if folder.is_file():
        raise PBPriorError(f"data.cache is the file {folder}. Give a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    images = part.identity(torch.arange(len(part))).numpy().tobytes()
    path = folder / f"{hashlib.sha256(terms + images).hexdigest()}.safetensors"
    with FileLock(path.with_suffix(".lock")):  # Ranks and other runs may share the folder.
        with suppress(FileNotFoundError, SafetensorError, KeyError):
            stored = safetensors.torch.load(path.read_bytes())
            is_whole = torch.equal(stored["sha256"], _checksum(path, stored["features"]))
            if is_whole and same_signature(stored["signature"].tolist(), signature):
                return stored["features"]
        features = compute(part).contiguous()
        stored = {"signature": torch.tensor(signature), "sha256": _checksum(path, features)}
        write_whole(path, safetensors.torch.save(stored | {"features": features}))
        return features


def _checksum(path: Path, features: Tensor) -> Tensor:
    """It covers the name too, so that one file cannot stand in for another."""
    content = path.name.encode() + safetensors.torch.save({"features": features})
    return torch.tensor(list(hashlib.sha256(content).digest()), dtype=torch.uint8)


MOST_IMAGES = 2_000_000
_TEST_NAMES = ("test", "testing", "val", "valid", "validation")


def load(folder: Path, reading: Reading) -> Source:
    listings = [_list(part, reading.earlier) for part in _parts(folder)]
    reading.shuffle.require_enough(len(listings[0][0]))
    counts = Counter(listings[0][1])
    classes = labelling.classes_to_learn(counts, f"The folder {folder}", reading.spelling)
    labels = [
        torch.from_numpy(labelling.numbered(names, classes, "The test folder"))
        for _, names in listings
    ]
    parts = [ImageFiles(paths, y) for (paths, _), y in zip(listings, labels, strict=True)]
    units = _units(listings[0][0], _parts(folder)[0])
    require(
        reading.group in (None, *units),
        f"data.group is {reading.group}. For images, give folder, for the folders inside a class, "
        "or name, for the start of a file's name.",
    )
    groups = None
    if reading.group:
        groups = group_numbers(
            units[reading.group], len(parts[0]), "The group", None, reading.spelling
        )
    source = image_source(folder.resolve().name, parts, classes, replace(reading, groups=groups))
    # Within a class, since each may number its files from 0.
    sizes = {k: len(set(zip(listings[0][1], names, strict=True))) for k, names in units.items()}
    # Some data sets repeat the class in a folder's or a file's name.
    found = [
        Unit(kind, n, kind="images'")
        for kind, n in sizes.items()
        if groups is None and max(7, 2 * len(classes)) < n <= 0.9 * len(parts[0])
    ]
    assumed = (labelling.DECLARED_BY_THE_DATA,)
    return replace(source, assumptions=assumed, groups=groups, layout=Layout(units=tuple(found)))


def _units(paths: list[Path], folder: Path) -> dict[str, list[str]]:
    """The two ways in which a path may name an image's patient, video or product."""
    inner = [path.relative_to(folder).parts[1:] for path in paths]
    # Up to the last number, or the first. A camera's date names no unit.
    starts = [re.sub(r"(?<=\d)\D.*", "", path.name) for path in paths]
    forms = [[stem_of(path.name) for path in paths], starts]
    counts = [len(set(zip((p.parent for p in paths), names, strict=True))) for names in forms]
    stems = forms[np.argmax([count * (count <= 0.9 * len(paths)) for count in counts])]
    stems = [re.sub(r".*(19|20)\d\d-?[01]\d-?[0-3]\d.*", "", stem) for stem in stems]
    return {
        "folder": [
            parts[0] if len(parts) > 1 else str(path)
            for parts, path in zip(inner, paths, strict=True)
        ],
        "name": [stem or str(path) for stem, path in zip(stems, paths, strict=True)],
    }


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def _parts(folder: Path) -> list[Path]:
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


def _list(folder: Path, earlier: bool) -> tuple[list[Path], list[str]]:
    paths, names = [], []
    strays = [path for path in visible(folder) if path.is_file()]
    for class_folder in _subfolders(folder):
        images, others = find_images(class_folder)
        for path in filter(is_image, () if earlier else others):
            raise PBPriorError(
                f"{path} is an image of a kind that is not read, and the bound would leave such "
                f"images out. Convert or rename it to one of {', '.join(sorted(SUFFIXES))}."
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
