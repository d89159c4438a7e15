"""The service as a DataNode calls it, over real sockets. Numbers in names are those of test_cluster.py's scenarios."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TMessageType, TType
from thrift.transport.TSocket import TSocket
from thrift.transport.TTransport import TFramedTransport

from ainode.iotdb.generated.ainode import TForecastReq, TForecastResp
from ainode.iotdb.tsblock import read_block as read_any_block
from ainode.node.node import Health
from tests.support import statistical
from tests.support.iotdb import NEURAL, NO_DEVICE, NOT_REGISTERED, STOCK_TYPES, WAVE, assert_direct
from tests.support.paths import TIMER_TINY
from tests.support.sensors import faulty
from tests.support.waiting import eventually
from tests.support.wire import Client, Long, Map, StatusError, ThriftError, read_block, write_block

SERIES = WAVE[:256]
BLOCK = write_block(SERIES)


def refusal(call, *arguments, **options):
    with pytest.raises(StatusError) as caught:
        call(*arguments, **options)
    return str(caught.value)


@pytest.mark.parametrize("model", NEURAL)
def test_6_and_9_forecast_and_inference_give_the_values_of_a_direct_call(client, model):
    assert_direct(client.forecast(model, WAVE[:2880], 96), model, WAVE[:2880], 96)
    (block,) = client.ask("inference", {1: model, 2: BLOCK, 3: Map(outputLength=48)})[2]
    assert_direct(read_block(block), model, SERIES, 48)


@pytest.mark.slow
@pytest.mark.parametrize("model", [*statistical.FORECASTERS, *statistical.DETECTORS])
def test_9_statistical_models_forecast_and_classify(client, model):
    horizon = len(SERIES) if model in statistical.DETECTORS else 96
    # CLASSIFY asks for a label for every row, and leaves the options unset.
    (block,) = client.ask("forecast", {1: model, 2: BLOCK, 3: horizon})[2]
    assert_direct(read_block(block), model, SERIES, horizon)


@pytest.mark.parametrize(("model", "length", "horizon"), [("sundial", 256, 96), ("stray", 256, 96), ("stray", 60, 60)])
def test_7_inference_without_attributes_gives_96_points_or_as_many_labels_as_there_are(client, model, length, horizon):
    (block,) = client.ask("inference", {1: model, 2: write_block(WAVE[:length])})[2]
    assert_direct(read_block(block), model, WAVE[:length], horizon)


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 3, "num_samples": 20},
        {"seed": 3, "quantile": 0.9},
        {"revin": False, "context_length": 64},
        {"lower_bound": 9.9, "upper_bound": 10.1, "cache_salt": "a"},
    ],
)
def test_options_take_effect(client, options):
    result = client.forecast("sundial", SERIES, 24, **options)
    assert_direct(result, "sundial", SERIES, 24, **options)
    assert np.abs(result - client.forecast("sundial", SERIES, 24)).max() > 0.01


def test_nulls_are_missing_values_and_columns_are_targets(client):
    columns = np.stack([SERIES, WAVE[256:512] * 3])
    columns[0, [0, 100, -1]] = np.nan
    assert_direct(client.forecast("chronos2", columns, 24), "chronos2", columns, 24)


def test_12_a_length_past_2880_is_refused_unless_the_setting_lifts_that(client, serve):
    expected = "1599: Attribute output_length expect value between 1 and 2880, got {} instead."
    for length in (2881, 0, -1):
        assert refusal(client.forecast, "timer_xl", SERIES, length) == expected.format(length)
    with Client(serve(rpc_max_output_length=3000).port) as lifted:
        assert lifted.forecast("naive_forecaster", SERIES, 2881).tolist() == [SERIES[-1]] * 2881


@pytest.mark.parametrize(
    ("method", "request_", "problem"),
    [
        ("forecast", {1: "unknown", 2: BLOCK, 3: 8}, NOT_REGISTERED),
        ("inference", {1: "unknown", 2: BLOCK}, NOT_REGISTERED),
        ("forecast", {1: "../sundial", 2: BLOCK, 3: 8}, "1504: "),
        ("forecast", {1: "moment", 2: BLOCK, 3: 8}, "1504: Model [moment] is not served."),
        ("forecast", {1: "sundial", 2: BLOCK[:-1], 3: 8}, "1599: The input is not a valid TsBlock"),
        ("forecast", {1: "sundial", 2: write_block([]), 3: 8}, "1599: The series is empty"),
        ("forecast", {1: "sundial", 2: BLOCK}, "1599: The request has no outputLength"),
        ("forecast", None, "1599: The request has no modelId"),
        ("forecast", {1: "sundial", 2: BLOCK, 3: 8, 7: Map(sede=1)}, "has no option 'sede'"),
        ("forecast", {1: "sundial", 2: BLOCK, 3: 8, 7: Map(seed="x")}, "1599: seed must be a whole number"),
        ("forecast", {1: "chronos2", 2: BLOCK, 3: 8, 4: "SELECT 1"}, "1599: Covariates given as SQL are not supported"),
        ("forecast", {1: "chronos2", 2: BLOCK, 3: 8, 5: "SELECT 1"}, "1599: Covariates given as SQL are not supported"),
        ("inference", {1: "sundial", 2: BLOCK, 3: Map(outputLength="x")}, "1599: outputLength must be a whole number"),
        ("inference", {1: "sundial", 2: BLOCK, 3: {1: 96, 2: 8}}, "1599: window=count(...) is not supported"),
        ("createTuningTask", {2: "new", 3: "sundial"}, "1599: Tuning is not supported"),
        ("createTrainingTask", {2: "new"}, "1599: Tuning is not supported"),
    ],
)
def test_a_bad_request_gets_a_status_that_names_the_fault_and_keeps_its_connection(client, method, request_, problem):
    assert problem in refusal(client.ask, method, request_)
    assert client.heartbeat() == "Running"


def test_empty_covariates_are_no_covariates(client):
    (block,) = client.ask("forecast", {1: "timer_xl", 2: BLOCK, 3: 8, 4: "", 5: "", 6: True, 7: Map()})[2]
    assert_direct(read_block(block), "timer_xl", SERIES, 8)


def test_an_unknown_method_gets_a_thrift_exception_and_keeps_its_connection(client):
    with pytest.raises(ThriftError, match="no method 'classify'"):
        client.call("classify", {1: "stray"})
    assert client.heartbeat() == "Running"


def test_unknown_methods_are_logged_by_name_as_text_and_seldom(client, caplog):
    for name in ["classify", "classify", "a\nERROR " + "x" * 500, *map(str, range(30))]:
        with pytest.raises(ThriftError):
            client.call(name)
    logged = [line for line in caplog.messages if "Thrift method" in line]
    assert logged[0] == "127.0.0.1 called the Thrift method 'classify', which this AINode does not have."
    assert "'a\\nERROR xxx" in logged[1]
    assert len(logged[1]) < 200
    assert len(logged) == 10


def test_a_mistyped_model_gets_the_nearest_id_and_iotdbs_statement(client):
    advice = "You can use 'SHOW MODELS' to retrieve the available models."
    expected = f"1504: Model [Moirai] is not registered yet. Did you mean moirai2? {advice}"
    assert refusal(client.forecast, "Moirai", SERIES, 1) == expected


def test_a_fault_of_the_node_itself_is_a_status_with_the_details_in_the_log(client, host, monkeypatch, caplog):
    monkeypatch.setattr(host.node, "devices", lambda: 1 / 0)
    reply = client.call("showAIDevices")
    assert (reply[1][1], reply[2]) == (1599, {})
    assert "ZeroDivisionError" in caplog.text


def test_a_heartbeat_echoes_its_timestamp_and_samples_the_load_when_asked(client):
    assert 4 not in client.call("getAIHeartbeat", {1: Long(1), 2: False})
    reply = client.call("getAIHeartbeat", {1: Long(-(2**62)), 2: True})
    assert (reply[1], reply[2]) == (-(2**62), b"Running")
    assert all(0 <= reply[4][rate] <= 100 for rate in (1, 2, 3))
    assert reply[4][4] > 2**20


def test_a_heartbeat_tells_of_trouble_but_not_of_an_ordinary_start(client, host, monkeypatch):
    reasons = []
    for health in (Health(False, "Starting."), Health(True, ""), Health(False, "The pool died.")):
        monkeypatch.setattr(host.node, "health", lambda health=health: health)
        reasons.append(client.call("getAIHeartbeat", {1: Long(1), 2: False}).get(3))
    assert reasons == [None, None, b"The pool died."]


def test_2_devices_are_shown(client, host):
    shown = client.ask("showAIDevices")[2]
    assert shown[b"cpu"] == b"cpu"
    assert len(shown) == len(host.node.devices())


def test_3_models_are_shown_with_stocks_types(client):
    _, ids, types, categories, states = client.ask("showModels", {}).values()
    for model, model_type in STOCK_TYPES.items():
        shown = [column[model.encode()].decode() for column in (types, categories, states)]
        assert shown == [model_type, "builtin", "active"]
    assert set(ids) == set(types) == set(categories) == set(states)
    assert b"moment" not in ids
    assert list(client.ask("showModels", {1: "unknown"}).values())[1:] == [[], {}, {}, {}]


def test_4_a_model_is_created_used_and_dropped(client, tmp_path):
    folder = shutil.copytree(TIMER_TINY, tmp_path / "model")
    client.register("mine", folder)
    shutil.rmtree(folder)
    shown = client.ask("showModels", {1: "mine"})
    assert (shown[2], shown[4][b"mine"], shown[5][b"mine"]) == ([b"mine"], b"user_defined", b"active")
    assert_direct(client.forecast("mine", SERIES, 24), "timer_xl", SERIES, 24)
    assert refusal(client.register, "mine", TIMER_TINY) == "1503: Model mine already exists"
    client.drop("mine")
    assert client.ask("showModels", {1: "mine"})[2] == []
    assert refusal(client.drop, "mine") == "1504: Model mine does not exist"
    assert refusal(client.register, "mine", tmp_path).startswith(f"1505: {tmp_path} has no file config.json")


def test_5_a_built_in_model_cannot_be_dropped(client):
    assert refusal(client.drop, "sundial") == "1506: Cannot delete built-in model: sundial"


@pytest.mark.parametrize("model", ["sundial", "timer_xl"])
def test_14_a_model_is_unloaded_and_loaded(client, model):
    for _ in range(2):
        client.unload(model)
    eventually(lambda: model not in client.loaded(["cpu"]).get("cpu", ()))
    for _ in range(2):
        client.load(model)
    eventually(lambda: model in client.loaded().get("cpu", ()))


def test_15_bad_loads_and_unloads_get_stocks_codes_and_words(client):
    twice = "Device ID list contains duplicate entries."
    for call, code in ((client.load, 1509), (client.unload, 1510)):
        assert refusal(call, "unknown", ["999", "999"]) == NOT_REGISTERED
        assert refusal(call, "sundial", ["999", "999"]) == f"{code}: {twice}"
        assert refusal(call, "sundial", ["999"]) == NO_DEVICE
    assert refusal(client.loaded, ["999"]) == NO_DEVICE
    assert client.call("showLoadedModels", {1: ["999"]})[2] == {}


@pytest.mark.parametrize("model", ["sundial", "timer_xl"])
def test_16_concurrent_forecasts_are_right_and_share_steps(serve, host, model):
    port, shared = serve().port, host.node.metrics.value("ainode_shared_steps_total", model=model)

    def run(thread):
        with Client(port) as client:
            windows = [WAVE[start : start + 2880] for start in range(3 * thread, 3 * thread + 3)]
            return [(window, client.forecast(model, window, 512)) for window in windows]

    with ThreadPoolExecutor(10) as threads:
        answers = [answer for some in threads.map(run, range(10)) for answer in some]
    for window, result in answers:
        assert_direct(result, model, window, 512)
    assert host.node.metrics.value("ainode_shared_steps_total", model=model) > shared


def test_1_a_removed_node_answers_then_forgets_its_id_and_stops(serve, tmp_path):
    stopped = threading.Event()
    (tmp_path / "system.properties").write_text("ainode_id=2\n")
    with Client(serve(on_stop=stopped.set).port) as client:
        client.ask("stopAINode")
    assert stopped.wait(30)
    assert not (tmp_path / "system.properties").exists()


def test_a_call_in_the_compact_protocol_is_answered_in_it(serve):
    transport = TFramedTransport(TSocket("127.0.0.1", serve().port))
    transport.open()
    protocol = TCompactProtocol(transport)  # the library's pure Python one, not the server's C codec
    protocol.writeMessageBegin("forecast", TMessageType.CALL, 300)
    protocol.writeStructBegin("arguments")
    protocol.writeFieldBegin("req", TType.STRUCT, -1)
    TForecastReq("sundial", BLOCK, 8, options={"seed": "5"}).write(protocol)
    protocol.writeFieldEnd()
    protocol.writeFieldStop()
    transport.flush()

    protocol, reply = TCompactProtocol(transport), TForecastResp()
    assert protocol.readMessageBegin() == ("forecast", TMessageType.REPLY, 300)
    protocol.readStructBegin()
    assert protocol.readFieldBegin()[1:] == (TType.STRUCT, 0)
    reply.read(protocol)
    transport.close()
    assert_direct(read_block(reply.forecastResult[0]), "sundial", SERIES, 8, seed=5)


class TestEarlierReleases:
    def test_forecast_of_208_has_its_options_in_field_6(self, client):
        (block,) = client.ask("forecast", {1: "sundial", 2: BLOCK, 3: 8, 6: Map(seed=5)})[2]
        assert_direct(read_block(block), "sundial", SERIES, 8, seed=5)

    @pytest.mark.parametrize("options", [{}, {"seed": 5}])
    def test_forecast_of_206_has_its_options_in_field_4_and_gets_a_bare_block(self, client, options):
        block = client.ask("forecast", {1: "sundial", 2: BLOCK, 3: 8, 4: Map(options)})[2]
        assert_direct(read_block(block), "sundial", SERIES, 8, **options)

    def test_a_failed_forecast_of_206_has_its_required_block(self, client):
        reply = client.call("forecast", {1: "unknown", 2: BLOCK, 3: 8, 4: Map()})
        assert (reply[1][1], reply[2]) == (1504, b"")

    @pytest.mark.parametrize("field", [4, 7])
    def test_inference_has_its_attributes_elsewhere(self, client, field):
        (block,) = client.ask("inference", {1: "sundial", 2: BLOCK, field: Map(predict_length=8, seed=5)})[2]
        assert_direct(read_block(block), "sundial", SERIES, 8, seed=5)

    def test_labels_are_int32_for_205(self, serve):
        with Client(serve(iotdb_version="2.0.5").port) as client:
            (block,) = client.ask("inference", {1: "stray", 2: BLOCK})[2]
        assert block[4] == 1
        assert_direct(read_any_block(block, 1, 96)[0], "stray", SERIES, 96)

    def test_register_has_the_uri_first_and_gets_shapes(self, client):
        reply = client.ask("registerModel", {1: f"file://{TIMER_TINY}", 2: "swapped"})
        assert reply[2] == {1: [2880, 1], 2: [96, 1], 3: [4], 4: [4]}
        client.drop("swapped")

    def test_the_setting_gives_206_a_list_of_devices_and_its_own_spelling(self, serve):
        with Client(serve(iotdb_version="2.0.6").port) as client:
            devices, shown = client.ask("showAIDevices")[2], client.ask("showModels", {})
        assert isinstance(devices, list)
        assert b"cpu" in devices
        assert (shown[4][b"arima"], shown[4][b"timer_tiny"]) == (b"BUILT-IN", b"USER-DEFINED")
        assert shown[5][b"arima"] == b"ACTIVE"


@pytest.mark.slow
def test_auto_and_seasonal_naive_find_the_season_without_times(client):
    quarters = np.tile([35.0, 27, 24, 34], 11)
    np.testing.assert_allclose(client.forecast("seasonal_naive", quarters[:40], 4), quarters[40:])
    halves = client.forecast("chronos2_tiny", quarters[:40], 4) / 2 + quarters[40:] / 2
    np.testing.assert_allclose(client.forecast("auto", quarters[:40], 4, network="chronos2_tiny"), halves, rtol=0.01)


def test_classify_with_alarms_labels_each_event_with_its_kind(client):
    (block,) = client.ask("forecast", {1: "alarms", 2: write_block(faulty()), 3: 2100})[2]
    assert np.ravel(read_block(block))[[400, 500, 910, 1400, 1750]].tolist() == [0, 1, 2, 4, 3]
