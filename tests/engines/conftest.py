import os

import pytest


@pytest.fixture(scope="session")
def started(tmp_path_factory):
    if "ENGINE" not in os.environ:
        pytest.skip("needs a real engine: run `make test-engines`")
    from support.real_engines import RealServer

    return RealServer(tmp_path_factory.mktemp("weights"))


@pytest.fixture
def server(started):
    """It has the model's own weights, and names no version."""
    yield started
    started.pause()
    started.load(1, label="default")
    started.resume()
