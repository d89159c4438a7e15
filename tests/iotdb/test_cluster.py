"""SQL on a real IoTDB with a real `ainode serve` joined to it.

The numbered tests are the sixteen scenarios of Apache's own integration tests, with the values checked too. A test
is skipped on a release that lacks its statement. They share one cluster and run in order: the last ones restart it.
"""

import asyncio
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from iotdb.utils.exception import StatementExecutionException

from ainode.config import Settings
from ainode.iotdb.membership import Membership
from tests.support.iotdb import (
    CONFIG_NODE,
    LONG_STEP_MS,
    NEURAL,
    NO_DEVICE,
    NOT_REGISTERED,
    STOCK_TYPES,
    WAVE,
    Cluster,
    assert_direct,
)
from tests.support.nodes import NO_CACHES, TINY
from tests.support.server import Server
from tests.support.statistical import DETECTORS
from tests.support.waiting import eventually

# The first start may have to fetch the jars.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

RAMP = np.arange(5760.0)
COLUMNS = {"s0": "FLOAT", "s1": "DOUBLE", "s2": "INT32", "s3": "INT64"}
DIALECTS = ("tree", "table")
NAMES_IN_201 = {
    "arima": "_ARIMA",
    "exponential_smoothing": "_ExponentialSmoothing",
    "naive_forecaster": "_NaiveForecaster",
    "stl_forecaster": "_STLForecaster",
    "gaussian_hmm": "_GaussianHMM",
    "gmm_hmm": "_GMMHMM",
    "stray": "_Stray",
}


class Database(Cluster):
    """The cluster with its data and its node, and the spelling of statements that differ between releases."""

    def needs(self, release, feature):
        if self.release < tuple(map(int, release.split("."))):
            pytest.skip(f"IoTDB {self.version} has no {feature}")

    @property
    def dialects(self):
        return DIALECTS if self.release >= (2, 0, 8) else DIALECTS[:1]

    def fill(self):
        rows = [f"({t}, {t}.0, {t}.0, {t}, {t}, {value!r})" for t, value in enumerate(WAVE.tolist())]
        insert = f"(time, s0, s1, s2, s3, wave) VALUES {', '.join(rows)}"
        columns = COLUMNS | {"wave": "DOUBLE"}
        for name, kind in columns.items():
            self.sql(f"CREATE TIMESERIES root.AI.{name} WITH DATATYPE={kind}")
        self.sql(f"INSERT INTO root.AI {insert}")
        if self.release >= (2, 0, 5):
            self.sql("CREATE DATABASE db", "table")
            self.sql(f"CREATE TABLE db.AI ({', '.join(f'{n} {kind} FIELD' for n, kind in columns.items())})", "table")
            self.sql(f"INSERT INTO db.AI {insert}", "table")

    def start_node(self, **settings):
        settings |= {"iotdb_version": self.version, "threads": 1, "step_ms": LONG_STEP_MS, **NO_CACHES}
        self.node = Server(self.home, "--join", CONFIG_NODE, **settings).start()
        eventually(lambda: self.ainodes() and self.ainodes()[0][1:] == ["Running", "127.0.0.1", self.node.thrift_port])

    def ainodes(self):
        return self.sql("SHOW AINODES").rows

    def create(self, model, folder, dialect="tree"):
        self.sql(f"CREATE MODEL {model} USING URI 'file://{folder}'", dialect)
        eventually(lambda: {"active", "ACTIVE"} & set(self.sql(f"SHOW MODELS {model}", dialect).column("State")))

    def name(self, model):
        """Before 2.0.5, only a fixed few models are built in; the neural ones are created under other names."""
        if self.release >= (2, 0, 5):
            return model
        if model in NEURAL:
            return f"created_{model}"
        return NAMES_IN_201.get(model) or pytest.skip(f"IoTDB {self.version} does not let {model} through")

    def inference(self, model, columns="wave", rows=2880, offset=0, horizon=None, **attributes):
        if horizon:
            attributes["outputLength" if self.release >= (2, 0, 8) else "predict_length"] = horizon
        query = f"SELECT {columns} FROM root.AI LIMIT {rows} OFFSET {offset}"
        return f'CALL INFERENCE({model}, "{query}"{"".join(f", {key}={value}" for key, value in attributes.items())})'

    def forecast(self, model, column="wave", offset=0, table=None, **arguments):
        self.needs("2.0.5", "FORECAST")
        table = table or f"(SELECT time, {column} FROM db.AI WHERE time >= {offset} AND time < {offset + 2880})"
        name = "targets" if self.release >= (2, 0, 8) else "input"
        rest = "".join(f", {key} => {value!r}" for key, value in arguments.items())
        return f"SELECT * FROM FORECAST(model_id => '{model}', {name} => {table} ORDER BY time{rest})"

    def predict(self, model, horizon, offset=0):
        """From 2880 points of the wave: by FORECAST where there is one, and else by CALL INFERENCE."""
        if self.release >= (2, 0, 5):
            return self.sql(self.forecast(model, offset=offset, output_length=horizon), "table").column("wave")
        return outputs(self.sql(self.inference(self.name(model), offset=offset, horizon=horizon)))

    def error(self, statement, dialect="tree"):
        with pytest.raises(StatementExecutionException) as caught:
            self.sql(statement, dialect)
        return str(caught.value)


def outputs(result):
    return result.column(result.header[-1])


@pytest.fixture(scope="module")
def db(stock_home):
    db = Database()
    db.start()
    try:
        db.fill()
        db.home = stock_home()
        db.start_node()
        if db.release < (2, 0, 5):
            for model, checkpoint in NEURAL.items():
                db.create(db.name(model), checkpoint)
        yield db
    finally:
        if hasattr(db, "node"):
            db.node.stop()
        db.stop()


def test_1_the_node_is_shown_as_running(db):
    for dialect in db.dialects:
        shown = db.sql("SHOW AINODES", dialect)
        assert shown.header[:2] == ["NodeID", "Status"]
        assert shown.rows == [[2, "Running", "127.0.0.1", db.node.thrift_port]]


def test_2_devices_are_shown(db):
    db.needs("2.0.6", "SHOW AI_DEVICES")
    for dialect in db.dialects:
        assert db.sql("SHOW AI_DEVICES", dialect).rows[-1] in (["cpu", "cpu"], ["cpu"])


def test_3_models_are_shown(db):
    db.needs("2.0.8", "SHOW MODELS that asks the AINode")
    for dialect in DIALECTS:
        shown = {model: rest for model, *rest in db.sql("SHOW MODELS", dialect).rows}
        assert {model: shown[model] for model in STOCK_TYPES} == {
            model: [model_type, "builtin", "active"] for model, model_type in STOCK_TYPES.items()
        }


def test_4_a_model_is_created_used_and_dropped(db):
    for dialect in db.dialects:
        db.create("user_chronos", TINY["chronos2_tiny"], dialect)
        result = db.sql(db.inference("user_chronos", horizon=48))
        assert_direct(outputs(result), "chronos2", WAVE[:2880], 48)
        db.sql("DROP MODEL user_chronos", dialect)
        eventually(lambda dialect=dialect: not db.sql("SHOW MODELS user_chronos", dialect).rows)
        assert not (db.home / "data/ainode/models/user_defined/user_chronos").exists()


def test_5_a_built_in_model_cannot_be_dropped(db):
    db.needs("2.0.8", "DROP MODEL that asks the AINode first")
    for dialect in DIALECTS:
        assert db.error("DROP MODEL sundial", dialect) == "1506: Cannot delete built-in model: sundial"


@pytest.mark.parametrize("model", STOCK_TYPES)
def test_6_and_7_inference_on_every_type_with_and_without_attributes(db, model):
    name = db.name(model)
    cases = {"wave": WAVE} | dict.fromkeys(COLUMNS, RAMP)
    rows = 256
    if name.startswith("created_"):  # IoTDB holds these to the shape and type given at their creation.
        cases, rows = {"wave": WAVE, "s1": RAMP}, 2880
    timed = {"generateTime": "true"} if db.release >= (2, 0, 5) else {}
    for column, values in cases.items():
        result = db.sql(db.inference(name, column, rows, horizon=48, **timed))
        assert_direct(outputs(result), model, values[:rows], 48)
        plain = db.sql(db.inference(name, column, rows))
        assert_direct(outputs(plain), model, values[:rows], 96)
        if db.release >= (2, 0, 8):
            assert (result.header, plain.header) == (["Time", "output"], ["output"])


def test_8_inference_on_two_columns(db):
    if db.release >= (2, 0, 8):
        problem = "Call inference function should not contain more than one input column, found [2] input columns."
        assert db.error(db.inference("sundial", "s0, s1", 256)) == f"701: {problem}"
    elif db.release < (2, 0, 5):
        result = db.sql(db.inference(db.name("naive_forecaster"), "s1, wave", 256, horizon=3))
        assert result.rows == [[255, WAVE[255]]] * 3
    else:
        pytest.skip(f"what IoTDB {db.version} does with two columns is not known")


@pytest.mark.parametrize("model", STOCK_TYPES)
def test_9_forecast_on_every_type(db, model):
    for column, kind in (COLUMNS | {"wave": "DOUBLE"}).items():
        statement = db.forecast(model, column, 2880, output_start_time=5760, output_length=96, output_interval=1)
        values = (WAVE if column == "wave" else RAMP)[2880:]
        assert_direct(db.sql(statement, "table").column(column), model, values, 96, truncated=kind.startswith("INT"))


def test_10_11_and_13_iotdb_refuses_bad_arguments_itself(db):
    db.needs("2.0.8", "FORECAST with these checks")
    too_early = (
        "The OUTPUT_START_TIME should be greater than the maximum timestamp of target time series."
        " Expected greater than [5759] but found [5759]."
    )
    for arguments, problem in (
        ({"output_start_time": 5759}, too_early),
        ({"output_length": 0}, "OUTPUT_LENGTH should be greater than 0"),
        ({"output_interval": -1}, "OUTPUT_INTERVAL should be greater than 0"),
        ({"timecol": "s0"}, "The type of the column [s0] is not as expected."),
    ):
        assert db.error(db.forecast("sundial", "s0", 2880, **arguments), "table") == f"701: {problem}"


def test_12_a_length_past_2880_is_refused(db):
    problem = "Attribute output_length expect value between 1 and 2880, got 2881 instead."
    error = db.error(db.inference(db.name("sundial"), horizon=2881))
    assert f"Error occurred while executing inference:[{problem}]" in error
    if db.release >= (2, 0, 8):
        error = db.error(db.forecast("sundial", output_length=2881), "table")
        assert error == f"1599: Error occurred while executing forecast:[{problem}]"


@pytest.mark.parametrize("model", ["sundial", "timer_xl"])
def test_14_a_model_is_loaded_and_unloaded(db, model):
    db.needs("2.0.6", "LOAD MODEL")
    for dialect in db.dialects:
        db.sql(f"LOAD MODEL {model} TO DEVICES 'cpu'", dialect)
        eventually(lambda dialect=dialect: ["cpu", model, 1] in db.sql("SHOW LOADED MODELS 'cpu'", dialect).rows)
        db.sql(f"UNLOAD MODEL {model} FROM DEVICES 'cpu'", dialect)
        eventually(lambda dialect=dialect: ["cpu", model, 1] not in db.sql("SHOW LOADED MODELS", dialect).rows)


def test_15_bad_loads_and_unloads(db):
    db.needs("2.0.8", "LOAD MODEL with these checks")
    for dialect in DIALECTS:
        assert db.error("LOAD MODEL unknown TO DEVICES 'cpu,0,1'", dialect) == NOT_REGISTERED
        for verb, code in (("LOAD MODEL sundial TO", 1509), ("UNLOAD MODEL sundial FROM", 1510)):
            assert db.error(f"{verb} DEVICES '999'", dialect) == NO_DEVICE
            assert db.error(f"{verb} DEVICES '0,0'", dialect) == f"{code}: Device ID list contains duplicate entries."


@pytest.mark.parametrize("model", ["sundial", "timer_xl"])
def test_16_ten_threads_get_the_right_values_and_share_steps(db, model):
    with ThreadPoolExecutor(10) as threads:
        results = list(threads.map(lambda offset: db.predict(model, 512, offset), range(50)))
    for offset, result in enumerate(results):
        assert_direct(result, model, WAVE[offset : offset + 2880], 512)
    assert db.node.metric("ainode_shared_steps_total", model=db.name(model)) > 0


@pytest.mark.parametrize("model", NEURAL)
def test_forecast_by_partition(db, model):
    table = "(SELECT time, s2 < 300 AS early, wave FROM db.AI WHERE time < 700)"
    # IoTDB's Python client cannot read the partition column, which IoTDB sends dictionary-encoded.
    statement = db.forecast(model, table=f"{table} PARTITION BY early", output_length=24)
    result = db.sql(f"SELECT time, wave FROM ({statement})", "table")
    in_order = result.column("wave")[np.argsort(result.column("time"))]
    assert_direct(in_order[:24], model, WAVE[:300], 24)
    assert_direct(in_order[24:], model, WAVE[300:700], 24)


@pytest.mark.parametrize("model", NEURAL)
def test_the_tree_models_forecast_function(db, model):
    db.needs("2.0.8", "forecast() in the tree model")
    result = db.sql(f"SELECT forecast(wave, 'MODEL_ID'='{model}', 'OUTPUT_LENGTH'='48') FROM root.AI")
    assert_direct(outputs(result), model, WAVE[-2880:], 48)


@pytest.mark.parametrize("model", DETECTORS)
def test_classify(db, model):
    db.needs("2.0.8", "CLASSIFY")
    table = "(SELECT time, wave FROM db.AI WHERE time < 256) ORDER BY time"
    result = db.sql(f"SELECT * FROM CLASSIFY(model_id => '{model}', input => {table})", "table")
    assert_direct(result.column("category"), model, WAVE[:256], 256)


def test_options_reach_the_model_and_a_wrong_one_is_named(db):
    sundial, options = db.name("sundial"), {"seed": 3, "num_samples": 20, "quantile": 0.9}
    assert_direct(outputs(db.sql(db.inference(sundial, **options))), "sundial", WAVE[:2880], 96, **options)
    assert "has no option 'sede'" in db.error(db.inference(sundial, sede=3))
    drift = db.inference(db.name("naive_forecaster"), "s2", 200, horizon=3, strategy="drift")
    assert outputs(db.sql(drift)).tolist() == [200, 201, 202]
    if db.release >= (2, 0, 5):
        result = db.sql(db.forecast(sundial, model_options="seed=3,num_samples=20,quantile=0.9"), "table")
        assert_direct(result.column("wave"), "sundial", WAVE[:2880], 96, **options)


def test_killing_the_pools_under_concurrent_sql_costs_no_answer(db):
    db.predict("sundial", 8)
    pools = [child for child in psutil.Process(db.node.pid).children() if "ainode.engine" in child.cmdline()]
    # Frozen first, the pools are sure to die with requests in hand.
    for pool in pools:
        pool.suspend()
    with ThreadPoolExecutor(10) as threads:
        results = threads.map(lambda offset: db.predict("sundial", 512, offset), range(30))
        try:
            eventually(lambda: db.node.metric("ainode_queue_depth") >= 2)
        finally:
            for pool in pools:
                pool.kill()
        for offset, result in enumerate(results):
            assert_direct(result, "sundial", WAVE[offset : offset + 2880], 512)
    assert db.node.metric("ainode_pool_restarts_total") >= 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_node_restarts_under_its_id_even_on_another_port(db, how):
    db.node.stop(how)
    db.start_node()
    assert db.ainodes()[0][0] == 2
    assert_direct(db.predict("timer_xl", 24), "timer_xl", WAVE[:2880], 24)


async def test_the_real_config_node_gives_back_a_lost_id_and_refuses_strangers(db, tmp_path, caplog):
    def join(port, **settings):
        membership = Membership(Settings(tmp_path, **settings), tls=None)
        return asyncio.wait_for(membership.join(("127.0.0.1", 10710), port), 30)

    assert await join(db.node.http_port) is None
    assert "has its one AINode already" in caplog.text
    assert await join(db.node.thrift_port, cluster_name="another") is None
    assert "ClusterName" in caplog.text
    assert await join(db.node.thrift_port) == 2


def test_the_cluster_restarts_under_the_node(db):
    db.stop()
    db.start("--keep-data")
    eventually(lambda: db.ainodes()[0][:2] == [2, "Running"])
    assert_direct(db.predict("chronos2", 24), "chronos2", WAVE[:2880], 24)


def test_1_remove_ainode_stops_the_node_and_its_next_start_registers_afresh(db):
    db.needs("2.0.5", "REMOVE AINODE")
    db.sql("REMOVE AINODE")
    assert db.node.process.wait(60) == 0
    eventually(lambda: not db.ainodes())
    db.start_node()
    assert db.ainodes()[0][0] > 2
    assert_direct(db.predict("timer_xl", 24), "timer_xl", WAVE[:2880], 24)


def test_a_cluster_on_the_compact_protocol(db):
    db.node.stop()
    db.stop()
    db.start("--keep-data", "--compact")
    db.start_node(thrift_compression_enabled=True)
    assert_direct(db.predict("timer_xl", 24), "timer_xl", WAVE[:2880], 24)
