"""Keeps other sites' pages from using the node through their visitors' browsers.

Any page can make a browser post to this host, and the `Origin` header then names the page's site. A site can also point
its own name at 127.0.0.1 (DNS rebinding), and then only the `Host` header gives it away. Programs send no `Origin`.
"""

from __future__ import annotations

import ipaddress
from functools import lru_cache

from starlette.types import ASGIApp, Receive, Scope, Send

from ainode.api.wire import problem_of
from ainode.config import Settings
from ainode.errors import Forbidden, quoted
from ainode.http.access import Access
from ainode.http.exchange import reply
from ainode.node.metrics import Metrics


def is_from_other_site(headers: dict[bytes, bytes]) -> bool:
    """Whether a browser has sent the request for a page that is not the node's own."""
    # A proxy may rewrite Host. Browsers say in Sec-Fetch-Site, which no page can set, whether the page is ours.
    if b"origin" not in headers or headers.get(b"sec-fetch-site") == b"same-origin":
        return False
    host = headers.get(b"host", b"").lower()
    return headers[b"origin"].lower() not in (b"http://" + host, b"https://" + host)


class SiteCheck:
    """Middleware that checks requests which get in without a key. Other sites' pages know no key to send."""

    def __init__(self, app: ASGIApp, settings: Settings, access: Access, metrics: Metrics) -> None:
        self._app, self._access, self._metrics = app, access, metrics
        self._origins, self._always_checks_host = settings.http_allowed_origins, bool(settings.http_allowed_hosts)
        self._hosts = {"localhost", settings.http_address.lower(), *settings.http_allowed_hosts}
        self._knows_host = lru_cache(64)(self._is_own_host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if error := self._refusal(dict(reversed(scope["headers"]))):  # As in routes, a header's first value counts.
            self._metrics.count_error(error)
            await reply(problem_of(error), error.http_status)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, headers: dict[bytes, bytes]) -> Forbidden | None:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        has_key = scheme.lower() == b"bearer" and bool(key.decode("latin-1").strip())
        keyless = self._access.lets_in_without_key(has_key)
        host = headers.get(b"host", b"").decode("latin-1").lower()
        if (self._always_checks_host or (keyless and self._access.on_loopback)) and not self._knows_host(host):
            advice = "Use its address, or add the name to ain_http_allowed_hosts."
            return Forbidden(f"This node does not answer to {quoted(host)}. {advice}", "Host")
        if not keyless or b"origin" not in headers or "*" in self._origins:
            return None
        origin = headers[b"origin"].decode("latin-1").lower()
        if origin in self._origins or not is_from_other_site(headers):
            return None
        return Forbidden(f"Pages from {quoted(origin)} may not use this node. See ain_http_allowed_origins.", "Origin")

    def _is_own_host(self, host: str) -> bool:
        """Whether `Host` names this node. Any IP address passes, since DNS rebinding works only with a name."""
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].removesuffix(".")
        if not name or name in self._hosts or "*" in self._hosts or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
