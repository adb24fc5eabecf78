"""The settings `data.*`, which are also the arguments of `SplitDataModule`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from pbprior.errors import require

SplitOrder = Literal["hashed", "legacy"]
IN_MEMORY = "<python>"
# These say how a file is written, so they also apply to the new rows of predict and export.
OF_NEW_ROWS = ("decimal", "encoding", "sheet", "date_order")

NO_TIME = "none"
# How an earlier run split and counted its rows.
BEFORE_FORMAT_4 = {"independent": True, "time": NO_TIME}


@dataclass
class DataSettings:
    """The data, and its split.

    Args:
        source: sample, mnist, fashion-mnist or cifar10; a CSV, TSV, JSON Lines, Parquet, xlsx or
            npz file; or a folder of images, with one folder for each class, or of IDX files.
        root: Where mnist, fashion-mnist or cifar10 is, or will be downloaded. With null, ./data.
        split_seed: Orders the examples, and so decides which ones fall in S_k.
        batch_size: Examples in an SGD step.
        limit: Keep only this many examples from the start of the order. Settings tuned on them
            may then certify any k whose S_k holds at least that many, and no smaller k.
        label: The column of a table that holds the label. For risk.kind hamming, a list of them.
        ignore: Columns of a table to leave out, such as identifiers.
        categorical: Columns of a table whose numbers are only names, such as postcodes.
        decimal: A table's decimal mark, if the file leaves it in doubt.
        encoding: A table's text encoding, if it is not Unicode, such as cp1252 from Excel.
        standardise: Treat a two-dimensional npz array as a table, with NaN for a missing cell.
        image_size: Side of the square that images are resized to. With null, the backbone's or 32.
        backbone: A pretrained timm model that turns each image into features, once.
        split_order: How the split seed orders the examples. legacy is an order that NumPy code with
            the same seed shares. With null, the built-in data sets take it, and all other data is
            hashed.
        group: The column of a table, or the array of an npz file, that names each row's patient,
            customer or speaker. For a folder of images, folder or name. A group then counts as one
            example, also in data.limit.
        sheet: The sheet of an xlsx file, if several have the label.
        date_order: Whether 01/02/2026 has the day or the month first, if the file leaves it open.
        case_sensitive: Keep classes, groups and subgroups apart that differ only in letter case.
        verbatim: Take their names exactly as they are written. NA and None are then names and no
            gaps, and P-07 is not P7.
        workers: Processes that load and augment the examples. The result is the same with none.
        features: stages joins the backbone's last three stages, and scales them by a slice of the
            data that is set aside. last takes its final output, normalised for each image, and
            sets nothing aside. With null, stages.
        cache: A folder that keeps a backbone's features, for later runs and after a kill.
        random_labels: A control: replace every label by a class that is drawn at random. A sound
            bound then stays at chance, however low the training error falls.
        independent: Declares that the rows, or the groups, were drawn independently, although
            some are equal or share an identifier. Repeats are then counted like any other row.
        time: The column of a table that says when each row arose. The earliest rows then train,
            and the latest are counted. With null, a date by which the table is in order. none
            declares that the order in time does not matter, and shuffles the rows.
    """

    source: str = "sample"
    root: str | None = None
    split_seed: int = 0
    batch_size: int = 100
    limit: int | None = None
    label: str | list[str] | None = None
    ignore: Sequence[str] | str = ()
    categorical: Sequence[str] | str = ()
    decimal: Literal["point", "comma"] | None = None
    encoding: str | None = None
    standardise: bool = False
    image_size: int | None = None
    backbone: str | None = None
    split_order: SplitOrder | None = None
    group: str | None = None
    sheet: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    case_sensitive: bool = False
    workers: int = 0
    features: Literal["stages", "last"] | None = None
    cache: str | None = None
    random_labels: bool = False
    verbatim: bool = False
    independent: bool = False
    time: str | None = None

    def __post_init__(self) -> None:
        self.source, self.root = str(self.source), self.root and str(self.root)
        self.cache = self.cache and str(self.cache)
        if self.label is not None:
            names = _names(self.label if np.ndim(self.label) else str(self.label))
            self.label = names[0] if len(names) == 1 else names
        self.ignore, self.categorical = _names(self.ignore), _names(self.categorical)
        for name, least in (("batch_size", 1), ("limit", 1), ("workers", 0)):
            value = getattr(self, name)
            require(
                value is None or value >= least, f"data.{name} is {value}. Give at least {least}."
            )
        require(
            self.image_size is None or 1 <= self.image_size <= 2048,
            f"data.image_size is {self.image_size}. Give 1 to 2048.",
        )
        require(
            self.features in (None, "stages", "last"),
            f"data.features is {self.features}. Give stages, last or null.",
        )
        require(
            0 <= self.split_seed < 2**32,
            f"data.split_seed is {self.split_seed}. Give 0 to 2³² − 1.",
        )
        require(
            self.split_order in (None, *get_args(SplitOrder)),
            f"data.split_order is {self.split_order}. Give hashed, legacy or null.",
        )


def _names(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(map(str, given))
