"""What every route is given: the request, the node, and a caller who has passed the access rules."""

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
from ainode.http.sites import is_from_other_site
from ainode.node.node import Node

S = TypeVar("S", bound=Struct)

_bearer = HTTPBearer(auto_error=False, scheme_name="key", description="Needed only if the node has keys.")


@dataclass(frozen=True)
class RequestContext:
    request: Request
    node: Node
    bodies: Bodies
    caller: Caller

    async def read(self, kind: type[S]) -> S:
        """For bodies without series. An empty one gives the defaults."""
        settings = self.node.settings
        return await self.bodies.read(self.request, lambda body: json_input.decode(body or b"{}", kind, settings))

    def ask(self, **fields: Any) -> ForecastRequest:
        """A request from this caller."""
        return ForecastRequest(**fields, client=self.request.scope["delivery"].client, tenant=self.caller.tenant)

    def require_manager(self) -> None:
        if not self.caller.may_manage:
            raise Forbidden("Managing models needs an admin key (ain_http_admin_keys).", "Authorization")
        if not self.caller.tenant and is_from_other_site(dict(reversed(self.request.scope["headers"]))):
            # Any site that the user visits can make their browser post to this host's ports.
            raise Forbidden("Another site's page needs an admin key to manage models.", "Origin")

    def count_answer(self, num_points: int) -> None:
        """Count a result of this many numbers against the node's memory limit, until the reply has been sent."""
        self.request.scope["delivery"].count(8 * num_points)


async def _admit(
    request: Request, key: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> RequestContext:
    state = request.app.state
    caller = state.access.identify(key and key.credentials)
    # Each pair of address and key is one client, and gets its own share of the node.
    request.scope["delivery"].client = f"{request.client.host if request.client else ''} {caller.tenant}".strip()
    return RequestContext(request, state.node, state.bodies, caller)


Admitted = Annotated[RequestContext, Depends(_admit)]


async def _admit_manager(context: Admitted) -> RequestContext:
    context.require_manager()
    return context


Manager = Annotated[RequestContext, Depends(_admit_manager)]
