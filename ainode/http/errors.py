"""The failures that only HTTP has."""

from ainode.errors import AinodeError


class NotFound(AinodeError):
    code, http_status = "not_found", 404


class MethodNotAllowed(AinodeError):
    code, http_status = "method_not_allowed", 405


class RequestTimeout(AinodeError):
    code, http_status = "request_timeout", 408


class UnsupportedEncoding(AinodeError):
    code, http_status = "unsupported_encoding", 415


class NotSupported(AinodeError):
    code, http_status = "not_supported", 501
