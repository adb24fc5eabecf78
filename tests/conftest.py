"""Slow imports are inside the functions, since the process that starts the workers needs none."""

import gc

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Searching the libraries' objects for garbage would slow the imports and every test.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption("--fault", help="Plant this fault of benchmarks/planted_faults.")


def pytest_configure(config):
    """Before any test imports a function that the fault replaces."""
    if name := config.getoption("fault"):
        from benchmarks.planted_faults import FAULTS

        if name not in FAULTS:
            raise pytest.UsageError("\n".join(["Give --fault one of these:", *FAULTS]))
        FAULTS[name].plant(patch := pytest.MonkeyPatch())
        config.add_cleanup(patch.undo)


def pytest_collection_finish():
    import torch

    torch.set_num_threads(1)  # The tests' networks are tiny, and a second thread only adds waiting.
    gc.freeze()


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded_torch():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def blank_figures(monkeypatch):
    """Figures are built, but rendering them is slow. Fixtures of a wider scope render real ones."""
    from matplotlib.figure import Figure

    from pbprior.report import figures

    for name in ("bound_versus_k", "network_bounds"):
        real = getattr(figures, name)
        monkeypatch.setattr(figures, name, lambda c, real=real: real(c) and Figure((0.1, 0.1)))


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """A folder with 600 training and 200 test digits."""
    from tests.support import sample_arrays, write_idx_folder

    images, labels = sample_arrays(800)
    folder = tmp_path_factory.mktemp("digits")
    return write_idx_folder(folder, (images[:600], labels[:600]), (images[600:], labels[600:]))


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """A tiny timm model with random weights, stored as a downloaded one would be."""
    import timm
    import torch
    from timm.models._hub import save_for_hf

    folder = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return f"local-dir:{folder}"
