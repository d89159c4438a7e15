import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ainode import models
from ainode.errors import InvalidModel
from ainode.models import architectures, open_checkpoint
from tests.support.native import FOLDERS, wave


@pytest.fixture(params=FOLDERS)
def folder(request, tmp_path):
    return shutil.copytree(FOLDERS[request.param], tmp_path / "model")


def rewrite(folder, change):
    tensors = load_file(folder / "model.safetensors")
    name = max(tensors, key=lambda each: tensors[each].size)
    change(tensors, name)
    save_file(tensors, folder / "model.safetensors")
    return name


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors, name: tensors.pop(name),
        lambda tensors, name: tensors.update({f"{name}.extra": tensors[name]}),
        lambda tensors, name: tensors.update({name: tensors[name][:-1]}),
        lambda tensors, name: tensors.update({name: tensors[name].astype(np.int32)}),
        lambda tensors, name: tensors.update({name: tensors[name] * np.nan}),
    ],
    ids=["missing", "extra", "shape", "type", "nan"],
)
def test_a_wrong_tensor_is_named(folder, change):
    name = rewrite(folder, change)
    with pytest.raises(InvalidModel, match=name):
        models.load(folder, "float32")


@pytest.mark.parametrize("value", [None, "many", -1, 2.5])
def test_a_wrong_key_is_named(folder, value):
    config = json.loads((folder / "config.json").read_text())
    key = "d_model" if "d_model" in config else "hidden_size"
    (folder / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(InvalidModel, match=key):
        open_checkpoint(folder)


def test_a_loaded_model_outlives_its_file(folder):
    model = models.load(folder, "float32")
    before = model.generate(wave(200), 5).forecast
    (folder / "model.safetensors").write_bytes(b"")
    np.testing.assert_array_equal(model.generate(wave(200), 5).forecast, before)
    with pytest.raises(InvalidModel, match="damaged or incomplete"):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "tensors", "parameters"), [("sundial", 212, 128_329_680), ("timer_xl", 116, 84_142_080)]
)
def test_the_published_sizes_add_up(name, tensors, parameters):
    architecture = architectures()[name]
    shapes = architecture.tensor_shapes(architecture.builtins[0].config)
    assert (len(shapes), sum(map(np.prod, shapes.values()))) == (tensors, parameters)
