import pytest

from speechrt_app import load
from tests.support import SEEDED, eventually
from tests.trials.harness import STEPS, Server


@pytest.fixture(scope="session")
def servers():
    started = []
    yield started
    for server in started:
        server.close()


@pytest.fixture
def server(servers, tmp_path_factory):
    """A ready and idle server. Trials share it until one of them stops it."""
    if not servers or servers[-1].process.poll() is not None:
        servers.append(Server(tmp_path_factory.mktemp("server"), "--cache-gib", "0.25"))
    eventually(lambda: servers[-1].is_ready() and servers[-1].is_idle(), 180)
    return servers[-1]


@pytest.fixture(scope="session")
def oracle():
    """The served model in this process, which gives the expected audio one request at a time."""
    with load(SEEDED, backend="torch", steps=STEPS) as engine:
        yield engine
