import os
import re
import shutil
import socket
import subprocess
import sys
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader

import pytest

from tests.support.paths import ROOT
from tests.support.waiting import eventually
from tests.support.wire import Client


def run(script, *arguments, **variables):
    command = [sys.executable] * (script == "iotdb") + [ROOT / "scripts" / script, *arguments]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
def test_a_node_is_started_in_the_background_and_stopped(tmp_path):
    node = {"IOTDB_AINODE_HOME": tmp_path, "AINODE_PYTHON": sys.executable, "AIN_RPC_PORT": 0, "AIN_HTTP_PORT": 0}
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/iotdb-ainode.properties").write_text("ain_system_dir=elsewhere\nain_log_level=ERROR\n")
    try:
        started = run("start-ainode.sh", "-d", **node)
        assert started.returncode == 0, started.stderr
        port = int(re.search(r"Thrift on port (\d+)", started.stderr)[1])
        with Client(port) as client:
            assert client.forecast("naive_forecaster", [1, 2], 1).tolist() == [2]
        second = run("start-ainode.sh", "-d", **node)
        assert (second.returncode, "already running" in second.stderr) == (1, True)
    finally:
        stopped = run("stop-ainode.sh", **node)
    assert (stopped.returncode, stopped.stdout) == (0, f"Stopped the node on {tmp_path}.\n")
    assert not (tmp_path / "elsewhere/ainode.pid").exists()


def test_a_stale_pid_file_stops_nobody(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        (tmp_path / "data/ainode/system").mkdir(parents=True)
        (tmp_path / "data/ainode/system/ainode.pid").write_text(f"{bystander.pid}\n")
        stopped = run("stop-ainode.sh", "--home", tmp_path, AINODE_PYTHON=sys.executable)
    assert (stopped.returncode, stopped.stdout) == (0, f"No node is running on {tmp_path}.\n")
    assert bystander.returncode == 0


def test_booting_iotdb_names_what_is_missing(tmp_path):
    done = run("iotdb", "start", PATH=tmp_path, AINODE_IOTDB_CACHE=tmp_path)
    assert (done.returncode, done.stderr.startswith("Java is missing")) == (1, True)


@pytest.fixture
def iotdb_script(tmp_path, monkeypatch):
    """The script's names, with a cluster folder of its own. `jars` are the usual cache's."""

    def load():
        loader = SourceFileLoader("iotdb_script", str(ROOT / "scripts/iotdb"))
        script = module_from_spec(spec_from_loader(loader.name, loader))
        loader.exec_module(script)
        return script

    jars = sorted(load().CACHE.glob("*/iotdb-server-*.jar"))
    monkeypatch.setenv("AINODE_IOTDB_CACHE", str(tmp_path))
    script = load()
    script.jars = jars
    return script


def test_a_distribution_is_found_by_its_root_or_its_lib_folder(iotdb_script, tmp_path):
    lib = tmp_path / "lib"
    lib.mkdir()
    (lib / "iotdb-server-2.0.7-SNAPSHOT.jar").touch()
    done = run("iotdb", "start", "--lib", tmp_path)
    assert (done.returncode, done.stderr) == (1, f"{lib} must hold one iotdb-confignode-VERSION.jar, and has 0.\n")
    (lib / "iotdb-confignode-2.0.7-SNAPSHOT.jar").touch()
    assert iotdb_script.find_jars(tmp_path, None) == ("2.0.7-SNAPSHOT", lib)
    assert iotdb_script.find_jars(lib, "2.0.10") == ("2.0.10", lib)


def test_a_damaged_record_of_the_running_cluster_is_named(tmp_path):
    (tmp_path / "running.json").write_text('{"pids": [1e999]}')
    done = run("iotdb", "stop", AINODE_IOTDB_CACHE=tmp_path)
    assert (done.returncode, done.stderr.startswith(f"{tmp_path}/running.json is damaged")) == (1, True)


@pytest.mark.slow
def test_the_start_up_probe_says_why_it_gets_no_answer(iotdb_script):
    if not iotdb_script.jars:
        pytest.skip("needs the jars that `scripts/iotdb start` fetches")
    (iotdb_script.HOME / "conf").mkdir(parents=True)
    (iotdb_script.HOME / "conf/logback.xml").write_text(iotdb_script.LOGBACK)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with iotdb_script.launch_probe(deaf.getsockname()[1], False, iotdb_script.jars[-1].parent) as probe:
            try:
                eventually(lambda: "Exception" in iotdb_script.probe_reason(), 120)
            finally:
                probe.kill()
    iotdb_script.START_TIMEOUT_S = 0
    with pytest.raises(SystemExit, match=r"did not answer.*checks the start says: .*IoTDBConnectionException"):
        iotdb_script.wait_until(lambda: False, iotdb_script.probe_reason, {})


def test_the_stubs_are_what_the_idl_gives(tmp_path):
    stubs = {path.name: path.read_text() for path in (ROOT / "ainode/iotdb/generated").glob("*.py")}
    compiler = shutil.which("thrift") and subprocess.check_output(["thrift", "--version"], text=True).split()[-1]
    if f"Thrift Compiler ({compiler})" not in stubs["common.py"]:
        pytest.skip("needs the version of the Thrift compiler that made the stubs")
    for folder in ("thrift", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (tmp_path / "ainode/iotdb").mkdir(parents=True)
    subprocess.run([tmp_path / "scripts/generate-stubs"], check=True)
    assert {path.name: path.read_text() for path in (tmp_path / "ainode/iotdb/generated").iterdir()} == stubs
