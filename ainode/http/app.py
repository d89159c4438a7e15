"""The application: its routes, health and metrics, and the one form that every failure takes."""

import logging
from functools import cache, partial

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from msgspec.structs import asdict
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from ainode import __version__
from ainode.api.wire import problem_of
from ainode.errors import AinodeError, Cancelled, InvalidInput, quoted
from ainode.http import embeddings, forecasts, gaps, models, nixtla, openapi, page, tuning
from ainode.http.access import Access
from ainode.http.context import Admitted
from ainode.http.delivery import Deliveries
from ainode.http.errors import MethodNotAllowed, NotFound
from ainode.http.exchange import JSON, Bodies, reply
from ainode.http.files import routes as files
from ainode.http.files.processes import FileProcesses
from ainode.http.nixtla.retries import Retries
from ainode.http.schemas import HealthReply
from ainode.http.sites import SiteCheck
from ainode.node.memory import measure_memory
from ainode.node.node import Node

log = logging.getLogger(__name__)

HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}

router = APIRouter(tags=["Operations"])


def make_app(node: Node, access: Access) -> FastAPI:
    app = FastAPI(
        title="ainode",
        version=__version__,
        description="Time-series forecasts, backtests and anomalies.",
        # FastAPI's pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses=openapi.failures(),
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.node, app.state.access = node, access
    app.state.bodies = Bodies(node.settings)
    app.state.file_processes = FileProcesses(node.settings)
    app.state.retries = Retries()
    for routes in (forecasts.router, gaps.router, embeddings.router, models.router, router, nixtla.router):
        app.include_router(routes)
    app.include_router(files.router)
    app.include_router(tuning.router)
    app.include_router(page.router)
    for kind in (AinodeError, ClientDisconnect, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explain)
    app.add_middleware(Deliveries, node)
    if origins := node.settings.http_allowed_origins:
        app.add_middleware(CORSMiddleware, origins, ["*"], ["*"], expose_headers=["Retry-After"])
    app.add_middleware(SiteCheck, node.settings, access, node.metrics)
    app.openapi = cache(partial(openapi.document, app))  # type: ignore[method-assign]
    return app


@router.get("/health", openapi_extra=openapi.describe(HealthReply))
async def health(request: Request) -> Response:
    """200 for as long as the node is alive, whether or not it is ready."""
    return reply(_health(request))


@router.get(
    "/health/ready",
    openapi_extra=openapi.describe(HealthReply),
    responses={503: {"content": {JSON: openapi.schema(HealthReply)}}},
)
async def readiness(request: Request) -> Response:
    """503 while the node is starting, has no working pool, or is stopping."""
    found = _health(request)
    return reply(found) if found["ready"] else reply(found, 503, HEADERS_BY_STATUS[503])


@router.get(
    "/metrics",
    response_class=Response,
    openapi_extra=openapi.describe(None),
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def metrics(context: Admitted) -> Response:
    """In Prometheus's text format."""
    await measure_memory(context.node.router.pools, context.node.metrics)
    return Response(generate_latest(context.node.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _health(request: Request) -> HealthReply:
    found = request.app.state.node.health()
    return HealthReply(alive=True, ready=found.ready, reason=found.reason)


async def _explain(request: Request, raised: Exception) -> Response:
    error = _as_error(request, raised)
    # The node has already counted a request that was cancelled because its client left.
    if not isinstance(error, Cancelled):
        request.app.state.node.metrics.count_error(error)
    problem = problem_of(error)
    log.debug("%s %s failed: %s", request.method, quoted(request.scope["path"]), problem.code)
    headers = HEADERS_BY_STATUS.get(error.http_status) or getattr(raised, "headers", None)
    if request.scope["path"] == "/validate_api_key":
        # Nixtla's SDK reads `detail` there, whatever the status.
        return reply(asdict(problem) | {"detail": problem.message}, error.http_status, headers)
    return reply(problem, error.http_status, headers)


def _as_error(request: Request, raised: Exception) -> AinodeError:
    path = quoted(request.scope["path"])
    match raised:
        case AinodeError():
            return raised
        case ClientDisconnect():
            return Cancelled("The client has gone.")
        case HTTPException(status_code=404):
            return NotFound(f"There is no route {path}. /openapi.json lists those that there are.")
        case HTTPException(status_code=405):
            return MethodNotAllowed(f"{path} does not take {request.method}.")
        case RequestValidationError():
            first = raised.errors()[0]
            return InvalidInput(f"{first['loc'][-1]} is not valid: {first['msg']}.", first["loc"][-1])
    # Starlette raises it again after the reply, and uvicorn logs it.
    return AinodeError("The node met an unexpected error. Its log has the details.")
