"""The OpenAPI document. Bodies are decoded by msgspec and not by FastAPI, so their schemas are added here."""

from __future__ import annotations

from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from ainode.api.wire import Problem
from ainode.forecasts import Chunk
from ainode.http.exchange import ARROW, EVENTS, JSON

REFERENCE = "#/components/schemas/{name}"
ARRAY = {"type": "array", "items": {"type": ["number", "boolean", "null", "array"]}}
BINARY = {"schema": {"type": "string", "format": "binary"}}

_mentioned: dict[Any, None] = {}


def describe(
    answer: Any, body: Any = None, status: int = 200, bulk: bool = False, events: bool = False
) -> dict[str, Any]:
    """A route's `openapi_extra`, from the types of its answer and body. `bulk` routes also take and give Arrow."""
    content = {JSON: schema(answer)} if answer else {}
    operation: dict[str, Any] = {"responses": {str(status): {"content": content}}}
    if body:
        fields = msgspec.structs.fields(body)
        required = any(field.required for field in fields)
        operation["requestBody"] = {"required": required, "content": {JSON: schema(body)}}
        if bulk:
            content[ARROW] = operation["requestBody"]["content"][ARROW] = BINARY
            operation["parameters"] = [_query_parameter(field.name) for field in fields if field.name != "series"]
    if events:
        schema(Chunk)
        meaning = "With `stream`. The data of each event is a Chunk, or a Problem if the event is named `error`."
        content[EVENTS] = {"schema": {"type": "string", "description": meaning}}
    return operation


def failures() -> dict[int | str, dict[str, Any]]:
    """The responses that all routes share. Given these, FastAPI leaves out its own 422, which is never sent."""
    meaning = "A failure. With 429 and 503 comes Retry-After."
    return {"default": {"description": meaning, "content": {JSON: schema(Problem)}}}


def document(app: FastAPI) -> dict[str, Any]:
    found = get_openapi(title=app.title, version=app.version, description=app.description, routes=app.routes)
    _, schemas = msgspec.json.schema_components(_mentioned, schema_hook=lambda _: ARRAY, ref_template=REFERENCE)
    found["components"]["schemas"] = schemas
    return found


def schema(kind: Any) -> dict[str, Any]:
    _mentioned[kind] = None
    return {"schema": {"$ref": REFERENCE.format(name=kind.__name__)}}


def _query_parameter(name: str) -> dict[str, Any]:
    meaning = "Only with an Arrow body: as in JSON, with commas between a list's items and options written name=value."
    return {"name": name, "in": "query", "description": meaning, "schema": {"type": "string"}}
