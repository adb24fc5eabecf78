import subprocess
import sys
from importlib.metadata import version

import pytest

WITHOUT = "import sys; sys.modules['torch'] = sys.modules['numpy'] = None\n"
MAIN = "from pbprior.__main__ import main; sys.exit(main())"


@pytest.mark.parametrize(
    ("flag", "text"), [("--help", "predict"), ("--version", version("pbprior"))]
)
def test_help_and_version_need_no_heavy_import(flag, text):
    assert text in subprocess.check_output([sys.executable, "-c", WITHOUT + MAIN, flag], text=True)
