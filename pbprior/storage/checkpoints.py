"""Finished work that `--resume` takes up. It is stored as tensors and JSON, never pickled."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import ConfigDict, TypeAdapter
from torch import Tensor

from pbprior.base.errors import require
from pbprior.base.files import write_whole
from pbprior.base.ranks import SOLO, Ranks

_WITH_TENSORS = ConfigDict(arbitrary_types_allowed=True)
_DIGEST = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Checkpoints:
    """Dataclasses, lists, dicts, numbers, text and tensors. Every rank gets the first rank's.

    Attributes:
        folder: With None, nothing is kept.
        run: Identifies the settings and the data. A prior from other data may have seen today's
            bound set, so a record of another run is refused.
    """

    folder: Path | None = None
    run: str = ""
    ranks: Ranks = SOLO

    def once(self, name: str, inputs: str, work: Callable[[], Any], kind: Any = Any) -> Any:
        """What `work` returns, of the type `kind`. It is reused while `inputs` stays the same."""
        stored = self.load(name)
        if stored is None or stored["inputs"] != inputs:
            stored = self.ranks.first({"inputs": inputs, "result": work()})
            self.save(name, stored)
            return stored["result"]
        return TypeAdapter(list[kind], config=_WITH_TENSORS).validate_python([stored["result"]])[0]

    def save(self, name: str, record: Any) -> None:
        if self.folder and self.ranks.is_first:
            content = _packed([self.run, record])
            write_whole(_path(self.folder, name), hashlib.sha256(content).digest() + content)

    def load(self, name: str) -> Any:
        folder = self.folder
        return folder and self.ranks.on_first(lambda: self._read(_path(folder, name)))

    def discard(self) -> None:
        if self.folder and self.ranks.is_first:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self, path: Path) -> Any:
        if not path.exists():
            return None
        stored = path.read_bytes()
        require(
            hashlib.sha256(stored[_DIGEST:]).digest() == stored[:_DIGEST],
            f"{path} is damaged. Delete it and resume again, which repeats only that stage.",
        )
        run, record = _unpacked(stored[_DIGEST:])
        require(
            run == self.run,
            f"{path} was made with other settings or data. Start again in a new --run_dir.",
        )
        return record


def _path(folder: Path, name: str) -> Path:
    return folder / f"{name.replace(' ', '_')}.checkpoint"


def _packed(record: Any) -> bytes:
    tensors: dict[str, Tensor] = {}

    def encoded(value: Any) -> Any:
        if isinstance(value, Tensor):
            # The layout in memory is kept, because it decides how a kernel rounds.
            axes = sorted(range(value.dim()), key=value.stride().__getitem__, reverse=True)
            name = str(len(tensors))
            tensors[name] = value.detach().cpu().permute(axes).contiguous().clone()
            return {"tensor": name, "axes": [axes.index(axis) for axis in range(value.dim())]}
        if is_dataclass(value):
            return encoded(vars(value))
        if isinstance(value, dict):  # As pairs, because JSON's keys are text.
            return {"pairs": encoded(list(value.items()))}
        return [encoded(item) for item in value] if isinstance(value, list | tuple) else value

    text = bytearray(json.dumps(encoded(record)).encode())
    return safetensors.torch.save(tensors | {"json": torch.frombuffer(text, dtype=torch.uint8)})


def _unpacked(content: bytes) -> Any:
    tensors = safetensors.torch.load(content)

    def decoded(value: Any) -> Any:
        if isinstance(value, dict) and "tensor" in value:
            return tensors[value["tensor"]].clone().permute(value["axes"])
        if isinstance(value, dict):
            return dict(decoded(value["pairs"]))
        return [decoded(item) for item in value] if isinstance(value, list) else value

    return decoded(json.loads(tensors["json"].numpy().tobytes()))
