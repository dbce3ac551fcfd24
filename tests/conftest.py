import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from support import forks
from support.chat_server import ChatServer
from support.clock import Clock
from support.cluster import Cluster
from support.command import Gym

os.environ.setdefault("GYM_FAST", "0")  # `make test-fast` covers the other libraries.
# A script's background job starts with SIGINT ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


def pytest_collection_finish(session):
    # Real peers and engines meet the product as a user starts it.
    if not any(item.path.parent.name in ("peers", "engines") for item in session.items):
        forks.install()
    gc.freeze()  # A full collection would look at every imported module, and stall a test that has a deadline.
    gc.set_threshold(20_000)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def clock(monkeypatch):
    return Clock(monkeypatch)


@pytest.fixture
def new_interpreters(monkeypatch):
    """For a test of start-up, of imports, or of what differs from one interpreter to the next."""
    for name, value in forks.FRESH.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def gym(tmp_path):
    with Gym(tmp_path) as command:
        yield command


@pytest.fixture
def chat_server():
    with ChatServer() as server:
        yield server


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as servers:
        yield servers
