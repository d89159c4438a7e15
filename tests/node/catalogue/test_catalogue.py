import json
import shutil
import subprocess
import sys

import pytest

from ainode import models
from ainode.config import Settings
from ainode.errors import BuiltinModel, InvalidModel, ModelExists, UnknownModel
from ainode.node.catalogue.catalogue import Catalogue
from tests.support.paths import SUNDIAL_TINY, TIMER_TINY
from tests.support.stage import ask, stage  # noqa: F401
from tests.support.statistical import DETECTORS, FORECASTERS
from tests.support.waiting import until

OWN_CODE = {"model_type": "custom_mantis", "pipeline_cls": "own.Pipeline", "auto_map": {"AutoConfig": "own.Config"}}


@pytest.fixture
def settings(tmp_path):
    return Settings(tmp_path / "home")


@pytest.fixture
def catalogue(settings):
    return Catalogue(settings)


def types(catalogue):
    return {entry.id: entry.model_type for entry in catalogue.entries()}


def needing_its_code(folder):
    shutil.copytree(SUNDIAL_TINY, folder)
    (folder / "config.json").write_text(json.dumps(OWN_CODE))
    (folder / "own.py").write_text("raise SystemExit('code in a model folder was run')")
    return folder


def test_a_new_home_has_the_built_in_models_and_no_files(catalogue, settings):
    neural = {
        "sundial": "sundial",
        "timer_xl": "timer",
        "chronos2": "t5",
        "moirai2": "moirai",
        "toto": "toto",
        "chronos_bolt": "t5",
        "timesfm": "timesfm2_5",
    }
    own = dict.fromkeys(["auto_ets", "theta", "intermittent", "seasonal_naive"], "statistical")
    own |= {"auto": "auto", "alarms": "alarms"}
    assert types(catalogue) == neural | own | dict.fromkeys(FORECASTERS + DETECTORS, "sktime")
    assert catalogue.state("arima") == "active"
    assert catalogue.fetch("arima").folder is None
    assert not settings.home.exists()


def test_it_imports_no_heavy_library():
    program = (
        "import sys; from ainode.config import Settings; from ainode.node.catalogue.catalogue import Catalogue\n"
        "for each in Catalogue(Settings()).entries(): each.architecture.describe(each.config)\n"
        "assert not {'torch', 'transformers', 'statsmodels', 'sklearn', 'pandas', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_registered_model_is_a_copy_of_two_files_that_survives_a_restart(catalogue, settings, tmp_path):
    entry = catalogue.add("mine", shutil.copytree(SUNDIAL_TINY, tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    restarted = Catalogue(settings)
    assert restarted.get("mine") == entry
    assert (entry.category, restarted.state("mine")) == ("user_defined", "active")
    assert sorted(file.name for file in restarted.fetch("mine").folder.iterdir()) == [
        "config.json",
        "model.safetensors",
    ]


def test_changes_by_another_process_are_noticed(catalogue, settings):
    other = Catalogue(settings)
    other.add("mine", SUNDIAL_TINY)
    first, fingerprint = catalogue.get("mine"), catalogue.fetch("mine").fingerprint
    other.remove("mine")
    other.add("mine", SUNDIAL_TINY)
    assert catalogue.get("mine") != first
    assert catalogue.fetch("mine").fingerprint != fingerprint
    other.remove("mine")
    assert "mine" not in types(catalogue)


def test_errors_carry_the_texts_of_apaches_ainode(catalogue):
    catalogue.add("mine", SUNDIAL_TINY)
    unknown = "Model [no] is not registered yet. You can use Forecaster.models() to list the models."
    for call, kind, text in [
        (lambda: catalogue.get("no"), UnknownModel, unknown),
        (lambda: catalogue.remove("no"), UnknownModel, "Model no does not exist"),
        (lambda: catalogue.remove("mime"), UnknownModel, "Model mime does not exist. Did you mean mine?"),
        (lambda: catalogue.remove("../builtin"), UnknownModel, "Model '../builtin' does not exist"),
        (lambda: catalogue.remove("sundial"), BuiltinModel, "Cannot delete built-in model: sundial"),
        (lambda: catalogue.add("mine", TIMER_TINY), ModelExists, "Model mine already exists"),
        (lambda: catalogue.add("arima", TIMER_TINY), ModelExists, "Model arima already exists"),
    ]:
        with pytest.raises(kind) as raised:
            call()
        assert raised.value.message == text


def test_the_stock_model_that_is_not_served_says_so(catalogue):
    with pytest.raises(UnknownModel, match=r"\[moment\] is not served. It is built into Apache's AINode"):
        catalogue.get("moment")


def test_without_the_extra_its_models_are_not_listed_and_say_what_to_install(settings, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    catalogue = Catalogue(settings)
    assert not {"chronos_bolt", "timesfm"} & types(catalogue).keys()
    with pytest.raises(UnknownModel, match=r"needs the hub extra.*pip install"):
        catalogue.get("timesfm")


def test_a_folder_that_needs_its_code_is_refused_with_a_pointer_to_plug_ins(catalogue, settings, tmp_path):
    with pytest.raises(InvalidModel, match=r"own Python code, which is never run.*plug-in"):
        catalogue.add("mine", needing_its_code(tmp_path / "source"))
    assert not settings.home.exists()


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(catalogue, tmp_path, name):
    file = shutil.copytree(SUNDIAL_TINY, tmp_path / "source") / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(InvalidModel, match=f"{file} is"):
        catalogue.add("mine", file.parent)
    file.unlink()
    with pytest.raises(InvalidModel, match=f"has no file {name}"):
        catalogue.add("mine", file.parent)


def test_a_stock_home_is_taken_over_as_it_is(settings):
    root = settings.models_dir
    shutil.copytree(SUNDIAL_TINY, root / "builtin/sundial")
    shutil.copytree(SUNDIAL_TINY, root / "builtin/moment")
    shutil.copytree(TIMER_TINY, root / "user_defined/tuned")
    shutil.copytree(TIMER_TINY, root / "user_defined/timesfm")
    needing_its_code(root / "user_defined/user_mantis")
    for stray in ("user_defined/__pycache__", "user_defined/empty"):
        (root / stray).mkdir()
    before = sorted(root.rglob("*"))

    catalogue = Catalogue(settings)
    assert {entry.id for entry in catalogue.entries() if entry.category == "user_defined"} == {"tuned", "timesfm"}
    assert "moment" not in types(catalogue)
    assert catalogue.state("sundial") == "active"
    assert catalogue.fetch("sundial").folder == root / "builtin/sundial"
    assert catalogue.fetch("timesfm").architecture == "timer_xl"
    with pytest.raises(InvalidModel, match=r"\[user_mantis\] is registered, but cannot be served.*custom_mantis"):
        catalogue.get("user_mantis")
    assert sorted(root.rglob("*")) == before

    catalogue.remove("user_mantis")
    assert not (root / "user_defined/user_mantis").exists()


@pytest.mark.parametrize("use", ["get", "fetch"])
@pytest.mark.parametrize("step", ["read_config", "check_tensors", "fingerprint"])
def test_a_removal_at_any_step_of_opening_a_model_makes_it_unknown(catalogue, settings, monkeypatch, use, step):
    other, real = Catalogue(settings), getattr(models, step)
    other.add("mine", SUNDIAL_TINY)
    if use == "fetch":
        catalogue.get("mine")
    monkeypatch.setattr(models, step, lambda *arguments: other.remove("mine") or real(*arguments))
    with pytest.raises(UnknownModel, match=r"^Model \[mine\] has just been removed or replaced. [^/]*$"):
        getattr(catalogue, use)("mine")


@pytest.mark.parametrize("replaced", [False, True])
async def test_a_removal_while_a_pool_loads_the_model_is_named_without_paths(stage, replaced):  # noqa: F811
    node = await stage.start()
    stage.cue("puppet").write_text("wait")
    forecast = await stage.send(ask(0))
    await until(lambda: node.router.placements("puppet"))
    Catalogue(node.settings).remove("puppet")
    if replaced:
        await stage.register("puppet", offset=100)
    stage.cue("puppet").unlink()
    with pytest.raises(InvalidModel, match=r"^[^/]*Its files have been removed or replaced by another process.$"):
        await forecast


def test_a_damaged_registered_model_is_named_without_the_hosts_paths(catalogue):
    catalogue.add("mine", SUNDIAL_TINY)
    catalogue.fetch("mine").weights.write_bytes(b"oops")
    with pytest.raises(InvalidModel, match=r"cannot be served: model.safetensors is damaged[^/]*$"):
        catalogue.get("mine")
