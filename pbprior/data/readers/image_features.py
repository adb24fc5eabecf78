"""Images as a network takes them: as they are, or as a frozen backbone's features."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock
from safetensors import SafetensorError
from torch import Tensor

from pbprior.base.devices import full_precision
from pbprior.base.errors import PBPriorError, require
from pbprior.base.files import write_whole
from pbprior.base.progress import tracking
from pbprior.base.tensors import same_signature
from pbprior.data.examples import Examples, Source, Tensors
from pbprior.data.readers.backbone import Backbone
from pbprior.data.readers.image_files import ImageFiles
from pbprior.data.reading import Reading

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


def load_backbone(preprocessing: dict[str, Any]) -> Backbone:
    fitted = preprocessing["backbone"]
    backbone = Backbone(fitted["name"], fitted.get("features", "stages"), preprocessing["size"])
    require_same_backbone(fitted, backbone.identity())
    return backbone


def require_same_backbone(fitted: dict[str, Any], found: dict[str, Any]) -> None:
    require(
        found["sha256"] == fitted["sha256"],
        f"The weights of {fitted['name']} differ from those that were certified. "
        "Restore that version of the backbone, or run pbprior fit again.",
    )
    stored = fitted.get("signature", found["signature"])  # Format 1 stored no signature.
    require(
        same_signature(found["signature"], stored),
        f"With the same weights, {fitted['name']} no longer gives the features that were "
        f"certified. Install timm {fitted.get('timm')}, or run pbprior fit again.",
    )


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
