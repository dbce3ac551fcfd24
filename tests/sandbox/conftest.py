import os
import shutil

import pytest


@pytest.fixture(autouse=True, scope="package")
def bubblewrap():
    if not (os.environ.get("GYM_BWRAP") or shutil.which("bwrap")):
        pytest.skip("needs bubblewrap, which `make test` installs where there is micromamba")


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    monkeypatch.setenv("GYM_SANDBOX_DIR", str(tmp_path / "scratch"))
    return tmp_path / "scratch"
