"""Every way in which a request can fail. Front ends translate `code` into their own statuses."""

from __future__ import annotations

from typing import Any, ClassVar


class AinodeError(Exception):
    """A failure whose message is fit to show a user. `field` names the input at fault, where one is."""

    code: ClassVar[str] = "internal"
    http_status: ClassVar[int] = 500
    counted = False
    """Whether a node has put it in its metrics."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.message, self.field)


class InvalidInput(AinodeError, ValueError):
    code, http_status = "invalid_input", 400


class InvalidSetting(AinodeError, ValueError):
    code, http_status = "invalid_setting", 400


class LimitExceeded(AinodeError, ValueError):
    code, http_status = "limit_exceeded", 413


class Unauthorized(AinodeError):
    code, http_status = "unauthorized", 401


class Forbidden(AinodeError):
    code, http_status = "forbidden", 403


class UnknownModel(AinodeError):
    code, http_status = "unknown_model", 404


class UnknownDevice(AinodeError):
    code, http_status = "unknown_device", 404


class UnknownJob(AinodeError):
    code, http_status = "unknown_job", 404


class DuplicateDevice(AinodeError):
    code, http_status = "duplicate_device", 400


class ModelExists(AinodeError):
    code, http_status = "model_exists", 409


class BuiltinModel(AinodeError):
    """Built-in models cannot be dropped."""

    code, http_status = "builtin_model", 409


class ModelInUse(AinodeError):
    """A model that adapters need can be neither dropped nor replaced."""

    code, http_status = "model_in_use", 409


class InvalidModel(AinodeError):
    """A model folder that cannot be served: a missing file, a wrong tensor, an unknown architecture."""

    code, http_status = "invalid_model", 422


class ForecastFailed(AinodeError):
    """The model ran and gave no usable answer."""

    code, http_status = "forecast_failed", 422


class Overloaded(AinodeError):
    code, http_status = "overloaded", 429


class Cancelled(AinodeError):
    code, http_status = "cancelled", 499


class Unavailable(AinodeError):
    """Something that the node needs is not there now: the hub, a pool, disk space, the node itself."""

    code, http_status = "unavailable", 503


class DeadlineExceeded(AinodeError, TimeoutError):
    code, http_status = "deadline_exceeded", 504


class OutOfMemory(AinodeError):
    code, http_status = "out_of_memory", 507


def error_for(code: str, message: str, field: str | None = None) -> AinodeError:
    """Rebuild an error from the parts that crossed a network."""
    kinds = {kind.code: kind for kind in AinodeError.__subclasses__()}
    return kinds.get(code, AinodeError)(message, field)


def quoted(value: object, limit: int = 80) -> str:
    """A user's value for a message: on one line, and cut short if it is long."""
    text = repr(value[: limit + 1] if isinstance(value, str) else value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def about_series(error: AinodeError, name: str | int) -> AinodeError:
    """A copy of the error that begins with the id of its series, or with its position if it has no id."""
    return type(error)(f"Series {quoted(name)}: {error.message}", error.field)


def names_series(error: AinodeError) -> bool:
    """Whether the error begins with the name of a series. An error from a remote node shows that only by its text."""
    return error.message.startswith("Series ")
