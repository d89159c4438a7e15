"""IoTDB's status codes, and the one that each of the node's errors gets."""

from __future__ import annotations

from collections.abc import Mapping

from ainode.errors import AinodeError, BuiltinModel, ModelExists, UnknownDevice, UnknownModel

SUCCESS = 200
START_REJECTED = 1002
ABOUT_AINODES = range(1500, 1600)
"""Releases number these differently: a second AINode is refused with 1501 by the newest, and with 1506 by 2.0.1."""

MODEL_EXISTS = 1503
UNKNOWN_MODEL = 1504
CREATE_FAILED = 1505
BUILTIN_MODEL = 1506
DROP_FAILED = 1507
UNKNOWN_DEVICE = 1508
LOAD_FAILED = 1509
UNLOAD_FAILED = 1510
INTERNAL_ERROR = 1599

_Codes = Mapping[type[AinodeError], int]
_COMMON: _Codes = {UnknownModel: UNKNOWN_MODEL, UnknownDevice: UNKNOWN_DEVICE, AinodeError: INTERNAL_ERROR}
_BY_METHOD: Mapping[str, _Codes] = {
    "registerModel": {ModelExists: MODEL_EXISTS, AinodeError: CREATE_FAILED},
    "deleteModel": {UnknownModel: UNKNOWN_MODEL, BuiltinModel: BUILTIN_MODEL, AinodeError: DROP_FAILED},
    "loadModel": {**_COMMON, AinodeError: LOAD_FAILED},
    "unloadModel": {**_COMMON, AinodeError: UNLOAD_FAILED},
}


def status_code(method: str, error: AinodeError) -> int:
    """The code that Apache's AINode gives to the same failure of the same call."""
    codes = _BY_METHOD.get(method, _COMMON)
    return codes.get(type(error), codes[AinodeError])
