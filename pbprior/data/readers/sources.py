"""From the value of --data.source to examples."""

from dataclasses import replace
from pathlib import Path

from pbprior.base.errors import PBPriorError, require
from pbprior.data import sample
from pbprior.data.examples import Source
from pbprior.data.readers import images, in_memory, published
from pbprior.data.readers.backbone import Backbone
from pbprior.data.reading import Reading
from pbprior.settings import IN_MEMORY, OF_NEW_ROWS

DEFAULT_ROOT = "data"
DOWNLOADABLE = (*published.IDX_DATA_SETS, "cifar10")
NAMED = ("sample", *DOWNLOADABLE)
_OF_NAMES = ("case_sensitive", "verbatim")
_OF_IMAGES = ("image_size", "backbone", "features", "cache")


def load_source(source: str, reading: Reading) -> Source:
    require(
        source != IN_MEMORY,
        "This run's data was passed in from Python, so the command line cannot read it. "
        "Save it as an npz file with the arrays x and y, and pass that as --data.source.",
    )
    require(
        (reading.labels == "class" and not reading.by)
        or not (source in NAMED or Path(source).expanduser().is_dir()),
        f"{source} has only images and their classes. For by, or a risk with other labels, give a "
        "table or an npz file, or a Dataset in Python.",
    )
    if source in DOWNLOADABLE:
        reading.allow_only(source, "root", *(_OF_IMAGES if source == "cifar10" else ()))
        folder = Path(reading.root or DEFAULT_ROOT).expanduser()
        require(not folder.is_file(), f"data.root is the file {folder}. Give its folder.")
        if source == "cifar10":
            return published.load_cifar10(folder, reading)
        return published.load_idx_data_set(source, folder)
    if source == "sample":
        reading.allow_only(source)
        return published.load_idx_folder(Path(sample.__file__).parent, "MNIST sample")

    path = Path(source).expanduser()
    if path.is_dir() and published.holds_any(path):
        reading.allow_only(source)
        return published.load_idx_folder(path, f"IDX files in {path.resolve().name}")
    if path.is_dir():
        reading.allow_only(source, *_OF_IMAGES, "standardise", "group", *_OF_NAMES)
        return images.load(path, reading)
    if not path.is_file():
        raise PBPriorError(
            f"data.source is {source}, and there is no such file or folder. "
            f"Give a path, or one of {', '.join(NAMED)}."
        )
    if path.suffix.lower() == ".npz":
        reading.allow_only(source, "standardise", "group", "time", "ignore", *_OF_NAMES)
        return in_memory.load_npz(path, reading)
    from pbprior.data.readers import table as tables  # It imports pandas.

    columns = "label", "group", "ignore", "categorical", "time"
    reading.allow_only(source, *columns, *OF_NEW_ROWS, "standardise", *_OF_NAMES)
    return tables.load(path, reading)


def absolute_paths(source: str, root: str | None) -> dict[str, str]:
    """The setting that finds the same data from another folder."""
    if source in DOWNLOADABLE:
        return {"root": str(Path(root or DEFAULT_ROOT).expanduser().absolute())}
    if source in (*NAMED, IN_MEMORY):
        return {}
    return {"source": str(Path(source).expanduser().absolute())}


def download(source: str, reading: Reading) -> None:
    """Fetch what reading this source would fetch, without decoding a folder of images."""
    if source in DOWNLOADABLE:
        load_source(source, replace(reading, backbone=None, image_size=None))
    if reading.backbone and (source == "cifar10" or Path(source).expanduser().is_dir()):
        Backbone(reading.backbone, "last", reading.image_size)
