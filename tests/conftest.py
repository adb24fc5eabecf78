import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure

from pbprior.report import figure
from tests.support import sample_arrays, write_idx_folder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# The tests' networks are tiny, and a second thread only adds waiting.
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def blank_figures(monkeypatch):
    """Figures are built, but rendering them is slow. Fixtures of a wider scope render real ones."""
    for name in ("bound_versus_k", "network_bounds"):
        real = getattr(figure, name)
        monkeypatch.setattr(figure, name, lambda c, real=real: real(c) and Figure((0.1, 0.1)))


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """A folder with 600 training and 200 test digits."""
    images, labels = sample_arrays(800)
    folder = tmp_path_factory.mktemp("digits")
    return write_idx_folder(folder, (images[:600], labels[:600]), (images[600:], labels[600:]))


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """A tiny timm model with random weights, stored as a downloaded one would be."""
    import timm
    from timm.models._hub import save_for_hf

    folder = tmp_path_factory.mktemp("backbone")
    torch.manual_seed(0)
    save_for_hf(timm.create_model("test_resnet"), folder, safe_serialization=True)
    return f"local-dir:{folder}"
