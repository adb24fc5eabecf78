import shutil
from pathlib import Path

import pytest

from tests.cli.conftest import cli  # noqa: F401
from tests.verification.make_fixture import make_here, tidy

RELEASED = sorted(Path(__file__).parent.glob("format-*"))


@pytest.fixture(scope="session")
def today(tmp_path_factory):
    """The same files in the format that this version writes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("today"))
        make_here()
        tidy()
    return folder


@pytest.fixture(params=[*RELEASED, None], ids=lambda path: path.name if path else "today")
def stored(request, tmp_path):
    """A copy of a stored run, its data and its exports, in the folder that `cli` runs in."""
    source = request.param or request.getfixturevalue("today")
    return shutil.copytree(source, tmp_path, dirs_exist_ok=True)
