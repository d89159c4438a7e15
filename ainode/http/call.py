"""What every route starts from: the node, and a caller who has been let in."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from msgspec import Struct

from ainode.errors import Forbidden
from ainode.forecasts import ForecastRequest
from ainode.http import json_input
from ainode.http.access import Caller
from ainode.http.exchange import Bodies
from ainode.http.room import Room
from ainode.node.node import Node

S = TypeVar("S", bound=Struct)

_bearer = HTTPBearer(auto_error=False, scheme_name="key", description="Needed only if the node has keys.")


@dataclass(frozen=True)
class Call:
    request: Request
    node: Node
    bodies: Bodies
    room: Room
    caller: Caller

    async def read(self, kind: type[S]) -> S:
        """For bodies without series. An empty one gives the defaults."""
        settings = self.node.settings
        return await self.bodies.read(self.request, lambda body: json_input.decode(body or b"{}", kind, settings))

    def ask(self, **fields: Any) -> ForecastRequest:
        """A request in the caller's name. Keys behind one proxy, and hosts that share a key, are different clients."""
        address = self.request.client.host if self.request.client else ""
        return ForecastRequest(**fields, client=f"{address} {self.caller.tenant}".strip(), tenant=self.caller.tenant)


async def _admit(request: Request, key: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]) -> Call:
    state = request.app.state
    return Call(request, state.node, state.bodies, state.room, state.access.identify(key and key.credentials))


Admitted = Annotated[Call, Depends(_admit)]


async def _admit_manager(call: Admitted) -> Call:
    if not call.caller.may_manage:
        raise Forbidden("Managing models needs an admin key (ain_http_admin_keys).", "Authorization")
    if not call.caller.tenant and "origin" in call.request.headers:
        # Any site that the user visits can make their browser post to this host's ports.
        raise Forbidden("A web page needs an admin key to manage models.", "Origin")
    return call


Manager = Annotated[Call, Depends(_admit_manager)]
