"""The names of a run's files and inputs, and writing a file so that it appears whole."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pbprior.base.errors import require

CONFIG, CERTIFICATE, PREPROCESSING = "config.yaml", "certificate.json", "preprocessing.json"
REPORT, FINGERPRINTS, SGD = "report.html", "fingerprints.safetensors", "sgd.safetensors"
WEIGHTS, PROGRAM, NETWORK = "model.safetensors", "model.pt2", "network.json"
ONNX, PARTIAL = "model.onnx", ".partial"
EXPORTED = (WEIGHTS, PROGRAM, ONNX, NETWORK, PREPROCESSING)
"""The files of an export that its certificate has hashes of."""


def folder_at(k: float) -> str:
    return f"k{float(k)!r}"


def weights_at(k: float, which: str) -> str:
    return f"{folder_at(k)}/{which}.safetensors"


def write_whole(path: Path, content: bytes) -> None:
    with writing_whole(path, mode="wb") as file:
        file.write(content)


@contextmanager
def writing_whole(path: Path, **options: Any) -> Iterator[Any]:
    """An open file that gets its name only if the block ends well. `options` go to `open`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open(**options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())  # Without this, a power cut could leave an empty file.
        partial.replace(path)
    except OSError as error:
        if error.filename not in (None, str(partial)):  # It is about a file that the block read.
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def sha256_of(path: Path) -> str:
    require(path.is_file(), f"{path} is no file. Check the path. Give a folder as one archive.")
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def require_unused(path: Path, option: str) -> None:
    require(
        not path.exists() or (path.is_dir() and not any(path.iterdir())),
        f"{path} already exists, and results are never overwritten. Give a new {option}.",
    )


def leaves(spec: dict[str, Any], name: str = "") -> dict[str, Any]:
    """The spec of each tensor of the inputs, in order, under its name."""
    if "dict" not in spec and "tuple" not in spec:
        return {name or "inputs": spec}
    parts = spec["dict"].items() if "dict" in spec else enumerate(spec["tuple"])
    stem = f"{name}." if name else "" if "dict" in spec else "inputs."
    inner = (leaves(part, f"{stem}{key}") for key, part in parts)
    return {key: value for found in inner for key, value in found.items()}
