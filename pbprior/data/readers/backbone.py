"""A frozen, pretrained trunk from timm, and the cache of its features."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional

from pbprior.base.devices import full_precision
from pbprior.base.errors import PBPriorError, require
from pbprior.base.files import write_whole
from pbprior.base.tensors import example_like, same_signature


class Backbone(nn.Module):
    """From RGB images in [0, 1] to features, with the trunk's own normalisation constants."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, features: str = "stages", size: int | None = None) -> None:
        super().__init__()
        try:
            import timm
        except ImportError as error:
            raise PBPriorError(
                'data.backbone needs timm. In the pbprior folder, run: pip install ".[timm]"'
            ) from error
        # timm's own models go by their short names, and other repositories by hf-hub:owner/name.
        located = name.removeprefix("timm/")
        located = f"hf-hub:{located}" if "/" in located and ":" not in located else located
        try:
            self.trunk = timm.create_model(located, pretrained=True, num_classes=0)
        except Exception as error:  # timm and the hub client raise many kinds.
            reason = str(error).strip().partition("\n")[0]
            raise PBPriorError(
                f"Cannot load the backbone {name} ({reason}). Check its name and the network, "
                "or give a downloaded copy as local-dir:FOLDER."
            ) from error
        config = timm.data.resolve_model_data_config(self.trunk)
        self.features, self.image_size = features, size or config["input_size"][-1]
        self.register_buffer("mean", torch.tensor(config["mean"]).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(config["std"]).view(-1, 1, 1))
        self.eval().requires_grad_(False)
        self.sha256 = self._hashed()  # Before any resizing, whose last bits vary by machine.
        trunk: Any = self.trunk
        is_rigid = hasattr(trunk, "set_input_size") and not getattr(trunk, "dynamic_img_size", 0)
        if is_rigid and self.image_size != config["input_size"][-1]:
            trunk.set_input_size(img_size=(self.image_size, self.image_size))
        blank = torch.zeros(1, 3, self.image_size, self.image_size)
        self._staged = features == "stages"
        try:
            self.widths = [part.size(1) for part in self._parts(blank)]
        except (AttributeError, AssertionError, TypeError, RuntimeError):  # It may have no stages.
            self._staged = False
            try:
                self.widths = [part.size(1) for part in self._parts(blank)]
            except (AssertionError, RuntimeError) as error:
                raise PBPriorError(
                    f"The backbone cannot take images of {size} pixels ({error}). "
                    "Set data.image_size to null for its own size."
                ) from error

    def forward(self, images: Tensor) -> Tensor:
        found = torch.cat(self._parts(images), dim=1)
        return found if self.features == "stages" else functional.layer_norm(found, self.widths)

    def _parts(self, images: Tensor) -> list[Tensor]:
        """The pooled outputs of the last three stages. Together they transfer better."""
        trunk: Any = self.trunk
        scaled = ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        if not self._staged:
            return [trunk(scaled)]
        final, stages = trunk.forward_intermediates(scaled, indices=3)
        return [*(s.flatten(2).mean(2) for s in stages[:-1]), trunk.forward_head(final)]

    def identity(self) -> dict[str, Any]:
        return {"sha256": self.sha256, "signature": self._signature(self.image_size)}

    def _signature(self, size: int) -> list[float]:
        """Random projections of the features of made-up images. They identify timm's code."""
        images = example_like({"shape": [3, size, size], "dtype": "float32"}, rows=2)
        with full_precision(self.mean.device):
            features = self(images.to(self.mean.device)).cpu()
        directions = example_like({"shape": [8], "dtype": "float32"}, rows=features.size(1)) - 0.5
        return (features @ directions).nan_to_num(0, 0, 0).flatten().tolist()

    def _hashed(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()


def load_backbone(preprocessing: dict[str, Any]) -> Backbone:
    fitted = preprocessing["backbone"]
    backbone = Backbone(fitted["name"], fitted["features"], preprocessing["size"])
    require_same_backbone(fitted, backbone.identity())
    return backbone


def require_same_backbone(fitted: dict[str, Any], found: dict[str, Any]) -> None:
    require(
        found["sha256"] == fitted["sha256"],
        f"The weights of {fitted['name']} differ from those that were certified. "
        "Restore that version of the backbone, or run pbprior fit again.",
    )
    require(
        fitted["signature"] is None or same_signature(found["signature"], fitted["signature"]),
        f"With the same weights, {fitted['name']} no longer gives the features that were "
        f"certified. Install timm {fitted.get('timm')}, or run pbprior fit again.",
    )


class FeatureCache:
    """A folder of features. A file is named by the hash of its images and of the backbone.

    Args:
        settings: Whatever else the features depend on.
    """

    def __init__(self, folder: str, backbone: Backbone, settings: tuple[Any, ...]) -> None:
        self.folder = Path(folder).expanduser()
        require(not self.folder.is_file(), f"data.cache is the file {self.folder}. Give a folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        versions = [version(name) for name in ("timm", "pillow", "pbprior")]
        device = backbone.mean.device.type
        self.key = repr((settings, backbone.sha256, backbone.features, versions, device)).encode()
        self.signature = backbone.identity()["signature"]

    def get(self, image_hashes: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        """The stored features. They are computed again if missing, damaged or from other code."""
        name = hashlib.sha256(self.key + image_hashes.numpy().tobytes()).hexdigest()
        path = self.folder / f"{name}.safetensors"
        with FileLock(path.with_suffix(".lock")):  # Ranks and other runs may share the folder.
            with suppress(FileNotFoundError, SafetensorError, KeyError):
                stored = safetensors.torch.load(path.read_bytes())
                is_whole = torch.equal(stored["sha256"], _checksum(path, stored["features"]))
                if is_whole and same_signature(stored["signature"].tolist(), self.signature):
                    return stored["features"]
            features = compute().contiguous()
            stored = {
                "features": features,
                "signature": torch.tensor(self.signature),
                "sha256": _checksum(path, features),
            }
            write_whole(path, safetensors.torch.save(stored))
            return features


def _checksum(path: Path, features: Tensor) -> Tensor:
    """It covers the name too, so that one file cannot stand in for another."""
    content = path.name.encode() + safetensors.torch.save({"features": features})
    return torch.tensor(list(hashlib.sha256(content).digest()), dtype=torch.uint8)
