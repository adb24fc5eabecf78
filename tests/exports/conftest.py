import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from pbprior import SplitDataModule
from pbprior.deploy import program
from tests.cli.conftest import cli  # noqa: F401


@pytest.fixture
def untraced(monkeypatch):
    """Leaves out model.pt2, which is slow to trace."""
    monkeypatch.setattr(program, "serialised", lambda _: None)


@pytest.fixture
def serve(tmp_path):
    """Each output twice: from one batch, and from one row at a time."""

    def run(folder, inputs):
        given, found = tmp_path / "given.npz", tmp_path / "found.npz"
        np.savez(given, **inputs)
        script = Path(__file__).with_name("serve.py")
        subprocess.run([sys.executable, script, folder / "model.onnx", given, found], check=True)
        return dict(np.load(found))

    return run


def bound_rows(certificate):
    """The places in the file of the rows that were counted."""
    places = torch.arange(certificate.data["rows"])
    data = SplitDataModule.from_dataset((places[:, None], places % 2), independent=True)
    shuffled, _ = data.bound_set(0).batch(places)
    return shuffled[-certificate.measured.n :, 0].numpy()


def columns_of(frame):
    return {
        name: column.to_numpy(float)
        if column.dtype.kind in "if"
        else column.fillna("").to_numpy(str)
        for name, column in frame.items()
    }
