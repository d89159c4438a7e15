"""A node opens all that the release left in a home."""

import json

import pytest

from ainode.errors import LimitExceeded
from tests.released.support import HERE, NODE_ID, TINY, WAVE
from tests.support.waiting import eventually


def test_it_rejoins_its_cluster_under_its_id(upgraded, config_node):
    eventually(lambda: config_node.calls)
    assert config_node.calls == [("restartAINode", "releasedCluster", NODE_ID)]
    assert f"ainode_id={NODE_ID}" in (upgraded.home / "data/ainode/system/system.properties").read_text().splitlines()


@pytest.mark.parametrize("model", TINY)
def test_its_registered_models_load_beside_their_old_profiles(remote, pinned, model):
    remote.load_model(model, "cpu")
    pinned(model, [[each for each in remote.models() if each.id == model], remote.forecast(WAVE, 3, model=model)])


def test_its_configuration_applies(remote):
    assert len(remote.forecast(WAVE, 3000, model="naive_forecaster").forecast) == 3000
    with pytest.raises(LimitExceeded):
        remote.forecast(WAVE, 3001, model="naive_forecaster")
    # The file gives this model twelve samples.
    usual, twelve, other = (remote.forecast(WAVE, 3, model="sundial_tiny", num_samples=n) for n in (None, 12, 20))
    assert usual.forecast == pytest.approx(twelve.forecast, abs=1e-3)
    assert usual.forecast != pytest.approx(other.forecast, abs=1e-3)


def test_a_start_without_ray_keeps_the_ray_devices_ids(upgraded):
    file = "data/ainode/system/ray-devices.json"
    assert json.loads((upgraded.home / file).read_text()) == json.loads((HERE / "home" / file).read_text())
