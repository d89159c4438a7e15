"""The HTTP front end: our own API under /v1, the routes that Nixtla's SDK calls, health and metrics."""

from ainode.http.server import HTTPFrontEnd

__all__ = ["HTTPFrontEnd"]
