import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ainode.errors import InvalidModel
from ainode.forecasts import ForecastRequest
from ainode.models import architectures, open_checkpoint
from ainode.series import Series
from tests.support.nodes import running_node
from tests.support.paths import ROOT

EXAMPLE = ROOT / "examples/plugin"


@pytest.fixture
def extend_path(monkeypatch):
    def extend(folder):
        monkeypatch.syspath_prepend(folder)
        architectures.cache_clear()

    yield extend
    architectures.cache_clear()


@pytest.mark.slow
async def test_the_example_is_installed_and_served(tmp_path, extend_path):
    subprocess.run([sys.executable, EXAMPLE / "ainode_autoregression.py", tmp_path / "line"], check=True)
    with pytest.raises(InvalidModel, match="installed as a plug-in"):
        open_checkpoint(tmp_path / "line")

    uv = shutil.which("uv", path=Path(sys.executable).parent)
    installer = [uv, "pip", "install", "--python", sys.executable] if uv else [sys.executable, "-m", "pip", "install"]
    subprocess.run([*installer, "--target", tmp_path / "site", EXAMPLE], check=True)
    extend_path(tmp_path / "site")
    async with running_node(tmp_path / "home") as node:
        await node.register_model("line", tmp_path / "line")
        up, down = await node.forecast(ForecastRequest([Series([0, 1, 2]), Series([9, 7])], 100, "line"))
    assert up.forecast.tolist() == list(range(3, 103))
    assert down.forecast.tolist() == list(range(5, -195, -2))


def test_a_plug_in_that_fails_to_load_is_logged_and_left_out(tmp_path, extend_path, caplog):
    before = set(architectures())
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ainode.architectures]\nbroken = no_such_module:Architecture\n")
    extend_path(tmp_path)
    assert set(architectures()) == before
    assert "Ignoring the plug-in broken" in caplog.text
