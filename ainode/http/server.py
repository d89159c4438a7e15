"""The listening port: uvicorn on the node's own loop."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl

import uvicorn

from ainode.config import Settings
from ainode.errors import InvalidSetting, Unavailable
from ainode.http.access import Access
from ainode.http.app import make_app
from ainode.http.connection import IDLE_TIMEOUT_S, BoundedConnection
from ainode.node.node import Node

FLUSH_TIMEOUT_S = 2


class HTTPFrontEnd:
    def __init__(self, node: Node) -> None:
        """Refuses settings that are unsafe or wrong, before anything listens."""
        self._settings = settings = node.settings
        try:
            found = socket.getaddrinfo(settings.http_address, settings.http_port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InvalidSetting(f"ain_http_address is not an address: {error}.", "http_address") from None
        # Of a name's addresses, IPv4 comes first.
        first = min(found, key=lambda each: each[0])
        self._family, self._address = first[0], first[4]
        access = Access(settings, str(self._address[0]))

        class PortConnection(BoundedConnection):
            max_connections = settings.max_connections
            idle: dict[BoundedConnection, None] = {}  # noqa: RUF012

        self._app = make_app(node, access)
        config = uvicorn.Config(
            self._app,
            http=PortConnection,
            ws="none",
            lifespan="off",
            log_config=None,
            # Its warnings are all about a client's malformed bytes, with which anyone could fill the log.
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=IDLE_TIMEOUT_S,
            timeout_graceful_shutdown=FLUSH_TIMEOUT_S + 1,
        )
        config.load()
        config.ssl = _tls(settings)
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)

    async def start(self) -> None:
        try:
            listener = socket.create_server(self._address, family=self._family)
        except OSError as error:
            place = f"{self._settings.http_address} port {self._settings.http_port}"
            reason = os.strerror(error.errno or 0)
            raise Unavailable(f"Cannot listen for HTTP on {place}: {reason}. See --http-port.") from None
        host, self.port = listener.getsockname()[:2]
        scheme = "https" if self._server.config.ssl else "http"
        self.url = f"{scheme}://[{host}]:{self.port}" if ":" in host else f"{scheme}://{host}:{self.port}"
        # `Server.serve` would also take over the signals, and wake ten times a second for ever.
        await self._server.startup([listener])

    async def close(self) -> None:
        """Replies get a moment to go out. Then the connections are dropped, which cancels the remaining work."""
        cutoff = asyncio.get_running_loop().call_later(FLUSH_TIMEOUT_S, self._drop_connections)
        await self._server.shutdown()
        cutoff.cancel()
        await self._app.state.file_processes.close()

    def _drop_connections(self) -> None:
        for connection in list(self._server.server_state.connections):
            connection.transport.abort()


def _tls(settings: Settings) -> ssl.SSLContext | None:
    certificate, key = settings.http_ssl_cert_file, settings.http_ssl_key_file
    if certificate is None:
        if key is not None:
            raise InvalidSetting("ain_http_ssl_key_file needs ain_http_ssl_cert_file.", "http_ssl_cert_file")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # Without a password, OpenSSL would ask the terminal for one and wait.
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        files = f"ain_http_ssl_cert_file ({certificate}) and ain_http_ssl_key_file ({key})"
        raise InvalidSetting(f"Cannot load {files}: {error.strerror}.", "http_ssl_cert_file") from None
    return context
