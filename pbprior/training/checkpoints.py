"""The files from which `--resume` goes on: each finished stage, and Lightning's checkpoints."""

import hashlib
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch.plugins import CheckpointIO
from pydantic import ConfigDict, TypeAdapter
from torch.utils._pytree import tree_map_only

from pbprior.base.errors import PBPriorError, require
from pbprior.base.files import write_whole
from pbprior.base.ranks import SOLO, Ranks

T = TypeVar("T")
_WITH_TENSORS = ConfigDict(arbitrary_types_allowed=True)
_DIGEST_SIZE = hashlib.sha256().digest_size


@dataclass(frozen=True)
class Checkpoints(CheckpointIO):
    """The first rank writes and reads for all. A file is loaded as plain values, never as code.

    Attributes:
        folder: With None, nothing is kept.
        run: Identifies the settings and the data. A prior from other data may have seen today's
            bound set, so a file of another run is refused.
    """

    folder: Path | None = None
    run: str = ""
    ranks: Ranks = SOLO

    def path(self, stage: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{stage.replace(' ', '_')}.ckpt"

    def has(self, stage: str) -> bool:
        return self.folder is not None and self.ranks.first(self.path(stage).exists())

    def once(self, stage: str, kind: type[T], work: Callable[[], T], inputs: str = "") -> T:
        """What `work` returns, or what it returned before the run was stopped.

        A stored result counts only if it was made from the same `inputs`.
        """
        if self.folder is None:
            return work()
        # In a list, since pydantic takes no options for a bare dataclass.
        adapter: TypeAdapter[Any] = TypeAdapter(list[kind], config=_WITH_TENSORS)  # type: ignore[valid-type]
        if self.has(stage):
            stored = self.load_checkpoint(self.path(stage))
            if stored["inputs"] == inputs:
                return adapter.validate_python(stored["result"])[0]
        result = work()
        values = tree_map_only(np.generic, np.generic.item, adapter.dump_python([result]))
        self.save_checkpoint({"inputs": inputs, "result": values}, self.path(stage))
        return result

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, **_: Any) -> None:  # type: ignore[override]
        if self.ranks.is_first:
            torch.save([self.run, checkpoint], file := io.BytesIO())
            content = file.getvalue()
            write_whole(Path(path), content + hashlib.sha256(content).digest())

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return self.ranks.on_first(lambda: self._read(Path(path)))

    def remove_checkpoint(self, path: Any) -> None:
        if self.ranks.is_first:
            Path(path).unlink(missing_ok=True)

    def _read(self, path: Path) -> dict[str, Any]:
        stored = path.read_bytes()
        content, digest = stored[:-_DIGEST_SIZE], stored[-_DIGEST_SIZE:]
        damaged = f"{path} is damaged. Delete it and resume again, which repeats only that stage."
        require(hashlib.sha256(content).digest() == digest, damaged)
        try:
            run, checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise PBPriorError(damaged) from None
        require(
            run == self.run,
            f"{path} was made with other settings or data. Start again in a new --run_dir.",
        )
        return checkpoint
