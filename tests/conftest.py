import os

import pytest
from hypothesis import settings

from tests.support.nodes import running_node
from tests.support.server import server  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests: IoTDB, Ray, installs, the soak")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep the tests away from the user's own node and settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AIN_") or name == "CLUSTER_NAME"]:
            patch.delenv(name)
        patch.setenv("IOTDB_AINODE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
async def node(tmp_path_factory):
    """A float32 node with the tiny checkpoints and no caches, shared by all tests that leave it as they found it."""
    async with running_node(tmp_path_factory.mktemp("node")) as started:
        yield started
