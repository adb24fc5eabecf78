"""A folder of images, with one folder for each class."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from pbprior.base.errors import PBPriorError, note, require
from pbprior.data.examples import Source
from pbprior.data.groups import Layout, Unit, stem_of
from pbprior.data.readers import labels as labelling
from pbprior.data.readers.groups import group_numbers
from pbprior.data.readers.image_features import image_source
from pbprior.data.readers.image_files import SUFFIXES, ImageFiles, find_images, is_image, visible
from pbprior.data.reading import Reading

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
