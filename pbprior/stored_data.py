"""A finished run's data, read again and split as it was then."""

import os
from dataclasses import replace
from typing import Any

from pbprior.base.errors import require
from pbprior.base.plugins import is_outside
from pbprior.bounds.risks import stored_risk
from pbprior.certificate import migrate
from pbprior.data.examples import with_class_names
from pbprior.data.module import SplitDataModule
from pbprior.run_folder import RunFolder
from pbprior.settings import IN_MEMORY
from pbprior.training.request import read
from pbprior.training.trainers import Trainers


def stored_data(
    run: RunFolder, moved: Any, trainers: Trainers, as_images: bool = False, collate: Any = None
) -> SplitDataModule:
    """`moved` has data settings that replace the run's, or is the data as `certify` takes it.

    With `as_images`, the images do not go through the run's backbone.
    """
    stored, config, preprocessing = run.certificate(), run.config(), run.preprocessing()
    require(
        not is_outside(stored.risk["kind"]),
        f"This run's risk is {stored.risk['kind']}, and a stored file is never allowed to import "
        "code, so its losses cannot be counted again. pbprior verify checks its arithmetic.",
    )
    options: dict[str, Any] = migrate.data_options(config) | {
        "cache": None
    }  # A recount reads the images.
    if as_images and "backbone" in preprocessing:
        options |= plain_images(preprocessing)
    options["stored"] = preprocessing  # Data in memory is read as soon as it is handed over.
    data = _unread(moved, options, config, stored.risk["labels"], collate)
    data.read_as(preprocessing)
    read(data, trainers)
    source = with_class_names(data.loaded, preprocessing.get("class_names"))
    if as_images and "backbone" in preprocessing:
        source = replace(source, set_aside=stored.data["set_aside"])
    data = data.with_source(source).conformed_to(preprocessing["inputs"], preprocessing["classes"])
    require(
        data.sha256 == stored.data["sha256"] and data.m == stored.m,
        f"The data differs from {stored.data['name']}, which this run certified. Point "
        "--data.root or --data.source at the same files. In Python, give the same dataset and "
        "collate_fn, or a SplitDataModule if certify had an array for group or by.",
    )
    data = data.declared(options["independent"])
    return data.with_risk(stored_risk(stored.risk, preprocessing["classes"]))


def plain_images(preprocessing: dict[str, Any]) -> dict[str, Any]:
    """The data settings that read images at the run's size, and leave out its backbone."""
    return {"backbone": None, "image_size": preprocessing["size"]}


def relocation(moved: Any) -> dict[str, Any]:
    """The data settings that say where the files now are."""
    moved = {"source": os.fspath(moved)} if isinstance(moved, str | os.PathLike) else moved
    return ({"root": None} if "source" in moved else {}) | moved if isinstance(moved, dict) else {}


def _unread(
    moved: Any, options: dict[str, Any], config: dict[str, Any], labels: str, collate: Any
) -> SplitDataModule:
    if isinstance(moved, SplitDataModule):
        return moved
    if isinstance(moved, dict | str | os.PathLike):
        options |= relocation(moved)
        return SplitDataModule.from_config(options, labels=labels, by=config.get("by"))
    require(options["source"] == IN_MEMORY, "This run read a file. Give its path as the dataset.")
    options = {name: value for name, value in options.items() if name not in ("source", "root")}
    return SplitDataModule.from_dataset(
        moved, **options, risk=config.get("risk"), by=config.get("by"), collate_fn=collate
    )
