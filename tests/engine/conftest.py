import pytest

from tests.builders.folders import write_drafter, write_laguna
from tests.engine.support import started


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A window of 64 leaves a ring no spare slot."""
    return write_laguna(tmp_path_factory.mktemp("model"), layers=2, window=64)


@pytest.fixture(scope="session")
def drafter(model, tmp_path_factory):
    return write_drafter(tmp_path_factory.mktemp("drafter"), model, layers=1)


@pytest.fixture(scope="module")
def engine(model, device):
    with started(model, device, max_concurrent=64, context=256) as engine:
        yield engine


@pytest.fixture(scope="module")
def cpu_engine(model):
    with started(model, "cpu", context=1024) as engine:
        yield engine
