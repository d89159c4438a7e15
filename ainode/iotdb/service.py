"""The AINode service: each call is decoded, passed to the node, and answered with a status."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import psutil
from thrift.Thrift import TApplicationException

from ainode.config import MIB
from ainode.errors import AinodeError, InvalidInput, LimitExceeded, quoted
from ainode.forecasts import ForecastRequest
from ainode.hints import message_for
from ainode.iotdb import status, tsblock
from ainode.iotdb.generated import ainode as rpc
from ainode.iotdb.generated import earlier
from ainode.iotdb.generated.common import TApplicationError, TSStatus
from ainode.iotdb.messages import CALL, MalformedMessage, Message
from ainode.options import integer, parsed
from ainode.series import Floats, Series

if TYPE_CHECKING:
    from ainode.node.node import Node

log = logging.getLogger(__name__)

DEFAULT_OUTPUT_LENGTH = 96
MAX_INPUT_LENGTH = 2880
"""The most rows that a DataNode passes to FORECAST."""
LENGTH_ATTRIBUTES = ("outputlength", "predict_length")
"""CALL INFERENCE's names for the horizon. IoTDB 2.0.6 and earlier use the second."""
MAX_UNKNOWN_METHODS, UNKNOWN_METHOD_INTERVAL_S = 10, 60
"""In each interval, this many names of unknown methods are logged, once each."""
DEVICE_WAIT_S = 45
"""How long a statement about devices waits for them to be found. IoTDB gives up on a call after 60 s."""

_SUCCESS = TSStatus(status.SUCCESS)
_length = integer(-(2**31), 2**31 - 1)
T = TypeVar("T")


class Service:
    def __init__(self, node: Node, on_removed: Callable[[], None]) -> None:
        self._node = node
        self._settings = node.settings
        self._on_removed = on_removed
        self._before_208 = node.settings.iotdb_version.startswith(("2.0.5", "2.0.6", "2.0.7"))
        self._starting_until = time.monotonic() + node.settings.request_timeout_s
        """Until then the heartbeat does not report a pool that is still starting, since requests just wait for it."""
        self._unknown_methods: dict[str, float] = {}
        """Those that have been logged, and when each may be logged again."""
        # Each method has a handler, and a function that makes its reply from a failure's status. Failures are never
        # sent as Thrift exceptions, because IoTDB retries those five times and then hides their text.
        self._methods: dict[str, tuple[Callable[[Message, str], Awaitable[Any]], Callable[[TSStatus], Any]]] = {
            "forecast": (self._forecast, rpc.TForecastResp),
            "inference": (self._inference, lambda failure: rpc.TInferenceResp(failure, [])),
            "getAIHeartbeat": (self._heartbeat, lambda failure: TApplicationError(failure.message)),
            "showModels": (self._show_models, rpc.TShowModelsResp),
            "showLoadedModels": (self._show_loaded, lambda failure: rpc.TShowLoadedModelsResp(failure, {})),
            "showAIDevices": (self._show_devices, lambda failure: rpc.TShowAIDevicesResp(failure, {})),
            "registerModel": (self._register, rpc.TRegisterModelResp),
            "deleteModel": (self._drop, _status_alone),
            "loadModel": (self._load, _status_alone),
            "unloadModel": (self._unload, _status_alone),
            "createTuningTask": (self._tune, _status_alone),
            "createTrainingTask": (self._tune, _status_alone),
            "stopAINode": (self._stop, _status_alone),
        }

    async def handle(self, payload: bytes, peer: str) -> bytes:
        call = Message(payload)
        if call.kind != CALL:
            raise MalformedMessage("its message is not a call")
        if call.method not in self._methods:
            self._log_unknown_method(call.method, peer)
            problem = f"This AINode has no method {quoted(call.method)}."
            return call.reply(TApplicationError(problem, TApplicationException.UNKNOWN_METHOD))
        method, wrap_failure = self._methods[call.method]
        started = time.perf_counter()
        try:
            return call.reply(await method(call, peer))
        except MalformedMessage:
            raise
        except AinodeError as refusal:
            # Its traceback leads back to it, a cycle that would keep the message in memory until the next collection.
            error = refusal.with_traceback(None)
        except Exception:
            log.exception("The Thrift call %s failed", call.method)
            error = AinodeError("The AINode failed unexpectedly. Its log has the details.")
        finally:
            if call.method in ("forecast", "inference"):
                self._node.metrics.time_request("thrift", started)
        self._node.metrics.count_error(error)
        failure = TSStatus(status.status_code(call.method, error), message_for("iotdb", error))
        if call.method == "forecast" and call.read(earlier.TEarlierForecastReq).optionsUpTo206 is not None:
            return call.reply(earlier.TEarlierForecastResp(failure, b""))
        return call.reply(wrap_failure(failure))

    def _log_unknown_method(self, method: str, peer: str) -> None:
        """The caller hides the reply's text from its user, so only the log can say what it asked for."""
        now, name = time.monotonic(), quoted(method)
        self._unknown_methods = {each: until for each, until in self._unknown_methods.items() if until > now}
        if name not in self._unknown_methods and len(self._unknown_methods) < MAX_UNKNOWN_METHODS:
            self._unknown_methods[name] = now + UNKNOWN_METHOD_INTERVAL_S
            log.warning("%s called the Thrift method %s, which this AINode does not have.", peer, name)

    async def _forecast(self, call: Message, peer: str) -> Any:
        request = call.read(rpc.TForecastReq)
        if (request.historyCovs or "").strip() or (request.futureCovs or "").strip():
            raise InvalidInput("Covariates given as SQL are not supported. The HTTP API takes them as values.")
        options, wants_bare_block = request.options, False
        if options is None:
            old = call.read(earlier.TEarlierForecastReq)
            options, wants_bare_block = old.optionsUpTo206 or old.optionsOf208 or {}, old.optionsUpTo206 is not None
        model, horizon = _required(request.modelId, "modelId"), _required(request.outputLength, "outputLength")
        series = await self._series(_required(request.inputData, "inputData"))
        result = tsblock.write_block(await self._run(model, series, horizon, options, peer))
        if wants_bare_block:
            return earlier.TEarlierForecastResp(_SUCCESS, result)
        return rpc.TForecastResp(_SUCCESS, [result])

    async def _inference(self, call: Message, peer: str) -> rpc.TInferenceResp:
        request = call.read(rpc.TInferenceReq)
        attributes = request.inferenceAttributes
        if attributes is None:
            old = call.read(earlier.TEarlierInferenceReq)
            if old.windowUpTo206 or old.windowOf201:
                raise InvalidInput("window=count(...) is not supported. Use head(...), tail(...) or LIMIT.", "window")
            attributes = old.attributesUpTo206 or old.attributesOf201 or {}
        named = _required(request.modelId, "modelId")
        model = self._builtin_of_201(named) if named.startswith("_") else named
        detector = (await self._node.capabilities(model)).detector
        series = await self._series(_required(request.dataset, "dataset"))

        horizon = min(DEFAULT_OUTPUT_LENGTH, series.length) if detector else DEFAULT_OUTPUT_LENGTH
        options = {}
        for name, value in attributes.items():
            if name.lower() in LENGTH_ATTRIBUTES:
                horizon = parsed(name, _length, value)
            else:
                options[name] = value
        columns = await self._run(model, series, horizon, options, peer)
        # Up to 2.0.5, IoTDB declares a detector's column INT32 and reads it as such whatever it is sent.
        as_int32 = detector and (model != named or self._settings.iotdb_version.startswith("2.0.5"))
        block = tsblock.write_block(columns, tsblock.INT32 if as_int32 else tsblock.DOUBLE)
        return rpc.TInferenceResp(_SUCCESS, [block])

    async def _series(self, block: bytes) -> Series:
        # A usual block takes microseconds. A huge one is read in a thread, so that it cannot delay the heartbeat.
        return self._read_series(block) if len(block) < MIB else await asyncio.to_thread(self._read_series, block)

    def _read_series(self, block: bytes) -> Series:
        """Several columns are the targets of one series."""
        return Series(tsblock.read_block(block, self._settings.max_variates, self._settings.max_points))

    async def _run(self, model: str, series: Series, horizon: int, options: Mapping[str, str], peer: str) -> Floats:
        """The forecast as [columns, horizon]."""
        limit = self._settings.rpc_max_output_length
        if not 1 <= horizon <= limit:
            kind = LimitExceeded if horizon > limit else InvalidInput
            raise kind(f"Attribute output_length expect value between 1 and {limit}, got {horizon} instead.", "horizon")
        timeout_s = self._settings.request_timeout_s
        request = ForecastRequest([series], horizon, model, options=options, timeout_s=timeout_s, client=peer)
        return (await self._node.forecast_block(request)).values[:, 0]

    def _builtin_of_201(self, name: str) -> str:
        """IoTDB 2.0.1 knows the statistical models as _NaiveForecaster, _ARIMA and so on, in any case."""
        builtins = (entry.id for entry in self._node.catalogue.entries() if entry.category == "builtin")
        return next((each for each in builtins if each.replace("_", "") == name[1:].lower()), name)

    async def _heartbeat(self, call: Message, peer: str) -> rpc.TAIHeartbeatResp:
        request = call.read(rpc.TAIHeartbeatReq)
        reply = rpc.TAIHeartbeatResp(request.heartbeatTimestamp or 0, "Running")
        health = self._node.health()
        if health.ready:
            self._starting_until = 0.0
        elif time.monotonic() > self._starting_until:
            reply.statusReason = health.reason
        if request.needSamplingLoad:
            # The load sample is optional, so the heartbeat succeeds even if the disk cannot be measured.
            with suppress(OSError):
                disk = psutil.disk_usage(str(self._settings.home))
                memory = psutil.virtual_memory()
                reply.loadSample = rpc.TLoadSample(psutil.cpu_percent(), memory.percent, disk.percent, float(disk.free))
        return reply

    async def _show_models(self, call: Message, peer: str) -> rpc.TShowModelsResp:
        wanted = call.read(rpc.TShowModelsReq).modelId
        models = [model for model in await self._node.models() if not wanted or model.id == wanted]
        return rpc.TShowModelsResp(
            _SUCCESS,
            [model.id for model in models],
            {model.id: model.model_type for model in models},
            {model.id: self._in_release_spelling(model.category) for model in models},
            {model.id: self._in_release_spelling(model.state) for model in models},
        )

    def _in_release_spelling(self, word: str) -> str:
        """A category or a state, as the AINode of the cluster's release spells it."""
        return word.upper().replace("_", "-").replace("BUILTIN", "BUILT-IN") if self._before_208 else word

    async def _show_loaded(self, call: Message, peer: str) -> rpc.TShowLoadedModelsResp:
        devices = call.read(rpc.TShowLoadedModelsReq).deviceIdList or ()
        await self._node.wait_for_devices(DEVICE_WAIT_S)
        return rpc.TShowLoadedModelsResp(_SUCCESS, self._node.loaded_models(devices))

    async def _show_devices(self, call: Message, peer: str) -> Any:
        await self._node.wait_for_devices(DEVICE_WAIT_S)
        if self._before_208:
            return earlier.TEarlierShowAIDevicesResp(_SUCCESS, list(self._node.devices()))
        return rpc.TShowAIDevicesResp(_SUCCESS, self._node.devices())

    async def _register(self, call: Message, peer: str) -> rpc.TRegisterModelResp:
        request = call.read(rpc.TRegisterModelReq)
        model, uri = _required(request.modelId, "modelId"), _required(request.uri, "uri")
        if "/" in model and "/" not in uri:
            model, uri = uri, model
        await self._node.register_model(model, uri)
        # Some IoTDB releases check every query against these shapes, so they are those of the longest FORECAST.
        shapes = rpc.TConfigs([MAX_INPUT_LENGTH, 1], [DEFAULT_OUTPUT_LENGTH, 1], [tsblock.DOUBLE], [tsblock.DOUBLE])
        return rpc.TRegisterModelResp(_SUCCESS, shapes, "")

    async def _drop(self, call: Message, peer: str) -> TSStatus:
        await self._node.drop_model(_required(call.read(rpc.TDeleteModelReq).modelId, "modelId"))
        return _SUCCESS

    async def _load(self, call: Message, peer: str) -> TSStatus:
        request = call.read(rpc.TLoadModelReq)
        await self._node.wait_for_devices(DEVICE_WAIT_S)
        self._node.start_loading(_required(request.existingModelId, "existingModelId"), request.deviceIdList or ())
        return _SUCCESS

    async def _unload(self, call: Message, peer: str) -> TSStatus:
        request = call.read(rpc.TUnloadModelReq)
        await self._node.wait_for_devices(DEVICE_WAIT_S)
        self._node.start_unloading(_required(request.modelId, "modelId"), request.deviceIdList or ())
        return _SUCCESS

    async def _tune(self, call: Message, peer: str) -> TSStatus:
        raise InvalidInput("Tuning is not supported from SQL. Export the data, and give the file to `ainode tune`.")

    async def _stop(self, call: Message, peer: str) -> TSStatus:
        log.info("Stopping, since %s has removed this AINode from its cluster.", peer)
        # Stop on the event loop's next iteration, by which time the reply has been written.
        asyncio.get_running_loop().call_soon(self._on_removed)
        return _SUCCESS


def _status_alone(failure: TSStatus) -> TSStatus:
    return failure


def _required(value: T | None, name: str) -> T:
    if value is None:
        raise InvalidInput(f"The request has no {name}.", name)
    return value
