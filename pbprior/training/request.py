"""What the user asks to have certified, before anything is read, checked or trained."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from pbprior.base.errors import require
from pbprior.bounds.risks import RiskSettings
from pbprior.callbacks import SnapshotCallback
from pbprior.data.groups import name_of_subgroups
from pbprior.data.module import SplitDataModule
from pbprior.data.readers.arrays import is_frame
from pbprior.data.readers.datasets import loaders_of
from pbprior.data.readers.sources import download
from pbprior.networks.factory import GIVE_MODEL, build_network, built, is_ours
from pbprior.presets import Given, Values, merged
from pbprior.settings import IN_MEMORY, Settings
from pbprior.training.trainers import Trainers

Model = nn.Module | Callable[..., nn.Module] | None

_LARGE = 1_000_000
"""A pretrained model with so many trainable weights gets the preset fine-tune."""
_OF_FILES = ("root", "standardise", "image_size", "backbone", "features", "cache")


@dataclass(frozen=True)
class Request:
    """
    Attributes:
        model: The user's network, or what builds it. With None, the settings name it.
        snapshots: The callback from the user's own training of `model`.
    """

    settings: Settings
    trainers: Trainers
    data: SplitDataModule
    model: Model = None
    snapshots: SnapshotCallback | None = None

    @classmethod
    def of(
        cls,
        settings: Settings,
        model: Model = None,
        data: SplitDataModule | None = None,
        snapshots: SnapshotCallback | None = None,
        trainer: Mapping[str, Any] | None = None,
    ) -> "Request":
        """`trainer` has options that are used, and not recorded. Other ranks start here."""
        require(
            model is None or callable(model), f"model is a {type(model).__name__}. {GIVE_MODEL}"
        )
        require(
            settings.pretrained or settings.data.backbone is None,
            f"The bound holds only if {settings.data.backbone} was trained without your images. "
            "Declare that with --pretrained true, or pretrained=True.",
        )
        require(
            settings.has_posterior or not snapshots,
            "Snapshots of your own loop are the centre of a prior. Leave out posterior.skip.",
        )
        trainers = Trainers({**settings.trainer, **(trainer or {})}, settings.data.workers)
        data = data or SplitDataModule(**asdict(settings.data), risk=settings.risk, by=settings.by)
        data.require_labels_of(settings.built_risk())
        return cls(settings, trainers, data, model, snapshots)

    @property
    def ks(self) -> list[float]:
        """Those of the settings, or else one. This reads the data."""
        settings = self.settings
        return settings.ks or [suited_k(self.data.m, bool(settings.target or settings.by))]

    @property
    def keeps_weights(self) -> bool:
        """With a backbone, `pretrained` is required, and says nothing about the head."""
        return self.settings.pretrained and not self.data.reading.backbone

    def outputs(self, data: SplitDataModule) -> int:
        """A built-in regression gets a second output, for the width of its intervals."""
        settings = self.settings
        if data.reading.labels != "number":
            return len(data.loaded.classes)
        is_built_in = self.model is None and is_ours(settings.network["class_path"])
        return 2 if is_built_in and settings.target.coverage and not settings.sgd.loss else 1

    def network_for(self, data: SplitDataModule, seed: int) -> nn.Module:
        """A new network, unless the user gave an instance."""
        if isinstance(self.model, nn.Module):
            return self.model
        if self.model is None:
            spec, outputs = self.settings.network, self.outputs(data)
            return build_network(spec, data.input_shape, outputs, len(data.units), seed)
        return built(self.model, data.input_shape, self.outputs(data), seed)


def suited_k(m: int, for_parts: bool) -> float:
    """The k at which one more example is worth as much to the prior as to the bound.

    If an error of 5% falls as the −0.3rd power of the training set's size, and the slack is two
    standard errors, that is where n^1.5 = 15·(m − n). Claims `for_parts` of the examples, such as
    one class or subgroup, get an n that is about 60% larger.
    """
    worth = 30 if for_parts else 15
    ks = [twentieths / 20 for twentieths in range(10, 20)]
    return min(ks, key=lambda k: abs(((1 - k) * m) ** 1.5 - worth * k * m))


def read(data: SplitDataModule, trainers: Trainers) -> None:
    """One rank downloads. Then all read at once, so that none times out waiting for another."""

    def hashed() -> str:
        data.load(trainers.device, trainers.show_progress)
        return data.sha256

    if trainers.ranks.size > 1:
        trainers.ranks.on_first(lambda: download(data.source, data.reading))
    require(
        len(set(trainers.ranks.on_each(hashed))) == 1,
        "The ranks read different data. Give every node the same files.",
    )


def from_python(
    model: Model,
    dataset: Any,
    reading: Values,
    config: Given,
    arguments: Values,
    progress: bool,
    snapshots: SnapshotCallback | None = None,
) -> Request:
    """From the arguments of `certify`.

    Args:
        reading: Any of label, group, test, collate_fn and by.
        arguments: Settings that are laid over `config`.
    """
    reading = dict(reading)
    by, risk = reading.pop("by", None), arguments.get("risk")
    arguments = arguments | {
        "by": name_of_subgroups(by),
        "risk": risk and vars(RiskSettings.of(risk)),
    }
    defaults: list[Values] = []
    if isinstance(dataset, SplitDataModule):
        defaults.append({"by": dataset.reading.by})
        if not risk:
            defaults.append({"risk": dict(vars(dataset.given_risk))})
    else:
        dataset, test, validation, batch_size = loaders_of(dataset, reading.get("test"))
        reading |= {"test": test, "validation": validation}
        if batch_size:
            defaults.append({"data": {"batch_size": batch_size}})
    if snapshots:
        own_loop = {"ks": snapshots.ks, "prior": {"kind": "snapshot"}, "posterior": {"skip": False}}
        defaults.append(own_loop | {"pretrained": snapshots.pretrained or None})
    reading = {name: value for name, value in reading.items() if value is not None}

    def over(preset: str) -> Settings:
        values = merged(config, arguments, [preset, *defaults], lambda f: _own(f, model, dataset))
        return Settings.of(values | {"data": _data(values.get("data", {}), dataset, reading)})

    is_table = model is None and (is_frame(dataset) or "label" in reading)
    settings = over("table" if is_table else "general")
    data = _datamodule(dataset, settings, reading, by)
    trainer = {} if progress else {"enable_progress_bar": False}
    request = Request.of(settings, model, data, snapshots, trainer)
    if _is_large_and_pretrained(request):
        request = replace(request, settings=over("fine-tune"))
        request.data.batch_size = request.settings.data.batch_size
        request.trainers.options["max_epochs"] = request.settings.trainer["max_epochs"]
    return request


def _datamodule(
    dataset: Any, settings: Settings, reading: Values, by: Any
) -> SplitDataModule | None:
    """None for a path, which the settings name."""
    given = dataset if isinstance(dataset, SplitDataModule) else None
    if given is None and settings.data.source == IN_MEMORY:
        options = {n: v for n, v in asdict(settings.data).items() if n not in ("source", "root")}
        options |= {"risk": settings.risk, "by": settings.by if by is None else by}
        return SplitDataModule.from_dataset(dataset, **options | reading)
    require(
        isinstance(by, str | None) and (given is None or given.reading.by == settings.by),
        "With a path, by names a column. With a SplitDataModule, give by to the module.",
    )
    return given


def _is_large_and_pretrained(request: Request) -> bool:
    if not request.settings.pretrained or request.model is None or request.snapshots:
        return False
    read(request.data, request.trainers)
    parameters = request.network_for(request.data, seed=0).parameters()
    return sum(p.numel() for p in parameters if p.requires_grad and not is_lazy(p)) >= _LARGE


def _own(file: Values, model: Model, dataset: Any) -> Values:
    """A file's settings, less those that describe other data or another network's inputs."""
    data = dict(file.get("data", {}))
    source, path = data.pop("source", None), _path(dataset)
    applies = path is not None and (
        os.path.realpath(source) == os.path.realpath(path)
        if source
        else model is None or not data.get("backbone")
    )
    if not applies:
        if data.get("backbone"):
            file.pop("pretrained", None)  # It referred to the dropped backbone.
        dropped = _OF_FILES if is_frame(dataset) else (*_OF_FILES, "label")
        data = {name: value for name, value in data.items() if name not in dropped}
    return file | {"data": data}


def _data(values: Values, dataset: Any, reading: Values) -> Values:
    """The section `data`, for this data set."""
    path = _path(dataset)
    unread = ["source"] + ([] if path else list(_OF_FILES) + ["label"] * (not is_frame(dataset)))
    unread = [f"data.{name}" for name in unread if values.get(name)]
    require(not unread, f"{', '.join(unread)} does not apply to this dataset. Leave it out.")
    columns = {
        n: v for n, v in reading.items() if n == "label" or (n == "group" and isinstance(v, str))
    }
    if not isinstance(dataset, SplitDataModule):
        require(
            path is None or columns.keys() == reading.keys(),
            "With a path, label and group name columns, and there is no test or collate_fn.",
        )
        return values | columns | {"source": path or IN_MEMORY}
    require(
        not reading,
        f"Give {' and '.join(reading)} to SplitDataModule.from_dataset, not to certify.",
    )
    theirs = asdict(dataset.settings)
    for name in ("split_seed", "split_order", "limit", "group", "time"):
        require(
            values.get(name) in (None, theirs[name]),
            f"data.{name} differs from your SplitDataModule's. Give it to the DataModule.",
        )
    return values | theirs | {n: values[n] for n in ("workers", "independent") if n in values}


def _path(dataset: Any) -> str | None:
    return str(Path(dataset).expanduser()) if isinstance(dataset, str | os.PathLike) else None
