"""Embeddings of series, and forecasts from input embeddings. Arrays travel as JSON numbers or as Arrow."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from fastapi import APIRouter, Response
from msgspec import Meta, Raw

from ainode.api import wire
from ainode.blocks import Block
from ainode.config import MIB, Settings
from ainode.embeddings import EmbeddingBlock, InputEmbeddings, block_of_embeddings, use_of
from ainode.errors import InvalidInput, LimitExceeded
from ainode.forecasts import DEFAULT_MODEL
from ainode.http import json_input
from ainode.http.bulk import answer, answer_forecasts, ask, from_query, read_series, sent_arrow, wants_arrow
from ainode.http.context import Admitted
from ainode.http.exchange import while_connected
from ainode.http.openapi import describe
from ainode.http.schemas import Body, Count, Level, ManySeriesBody, Options
from ainode.http.series_input import at_position, check_count, check_id
from ainode.series import Floats

MAX_SERIES_BYTES = 32 * MIB
"""The most JSON that one series may take. Decoding it holds the interpreter's lock, which stalls the event loop."""
ARRAYS = ("vectors", "centre", "spread", "missing", "seed")

router = APIRouter(prefix="/v1", tags=["Embeddings"])

Numbers = Annotated[Raw, Meta(extra_json_schema={"type": ["array", "number", "boolean"]})]


class EmbedBody(ManySeriesBody, kw_only=True):
    per: Literal["series", "patch"] | None = None
    layer: Literal["output", "input"] = "output"


class SeriesEmbedding(TypedDict, total=False):
    """`embedding` for the output layer. The other fields are the input layer's, and can be sent back as they are."""

    id: str | None
    embedding: Floats
    vectors: Floats
    centre: Floats
    spread: Floats
    missing: Floats
    seed: Floats


class EmbedReply(TypedDict):
    embeddings: list[SeriesEmbedding]


class InputEmbeddingsBody(Body, kw_only=True):
    """`vectors` is [patches, width] or [targets, patches, width]. The forecast is times `spread`, plus `centre`."""

    id: str | int | None = None
    vectors: Numbers
    centre: Numbers = msgspec.field(default_factory=Raw)
    spread: Numbers = msgspec.field(default_factory=Raw)
    missing: Numbers = msgspec.field(default_factory=Raw)
    seed: Numbers = msgspec.field(default_factory=Raw)
    cache_salt: str = ""


class EmbeddedForecastBody(Body, kw_only=True):
    series: list[InputEmbeddingsBody]
    horizon: Count
    model: str = DEFAULT_MODEL
    quantiles: list[Level] = msgspec.field(default_factory=list)
    options: Options = msgspec.field(default_factory=dict)
    timeout_s: Annotated[float, Meta(gt=0)] | None = None


@router.post("/embeddings", openapi_extra=describe(EmbedReply, EmbedBody, bulk=True))
async def embeddings(context: Admitted) -> Response:
    """One vector for each series, or one for each of its patches."""
    body, series = await read_series(context, EmbedBody)
    request = ask(context, body, series, horizon=1, embeddings=use_of(body.per, body.layer))
    made = await while_connected(context.request.receive, context.node.embed(request))
    return await answer(context, "embeddings", _rows(made, wants_arrow(context)), made.values.size)


@router.post("/embeddings/forecast", openapi_extra=describe(wire.Forecasts, EmbeddedForecastBody, bulk=True))
async def forecast_embeddings(context: Admitted) -> Response:
    """Forecast from input embeddings, such as those that /v1/embeddings gives with `layer=input`."""
    http, settings = context.request, context.node.settings
    if sent_arrow(context):
        body = from_query(http.query_params, EmbeddedForecastBody, settings)
        series = await context.bodies.read(http, partial(_from_arrow, settings), may_expand=True)
    else:
        body, series = await context.bodies.read(http, partial(_from_json, settings))
    request = context.ask(**msgspec.structs.asdict(body) | {"series": series}, embeddings="given")
    return await answer_forecasts(context, await while_connected(http.receive, context.node.forecast_block(request)))


def _rows(made: EmbeddingBlock, one_type: bool) -> Iterator[dict[str, Any]]:
    """`one_type` is for Arrow, whose cells in a column must be alike: if any series has a target axis, all get one."""
    add_axis = one_type and made.use != "series" and made.series.has_target_axis.any()
    for index, each in enumerate(made.each()):
        arrays = {name: getattr(each, name) for name in ARRAYS} if made.use == "input" else {"embedding": each}
        if add_axis and not made.series.has_target_axis[index]:
            arrays = {name: array[None] for name, array in arrays.items()}
        yield {"id": made.series.ids[index], **arrays}


def _from_json(settings: Settings, text: memoryview) -> tuple[EmbeddedForecastBody, Block]:
    body = json_input.decode(text, EmbeddedForecastBody, settings)
    written, body.series = body.series, []
    check_count(len(written), settings)
    return body, _block(map(_decoded, written))


def _decoded(written: InputEmbeddingsBody) -> dict[str, Any]:
    if sum(len(getattr(written, name)) for name in ARRAYS) > MAX_SERIES_BYTES:
        raise LimitExceeded(f"One series' embeddings may take {MAX_SERIES_BYTES // MIB} MiB as JSON.", "vectors")
    fields = msgspec.structs.asdict(written)
    for name in ARRAYS:
        if not len(fields[name]):  # It was not given, so `InputEmbeddings` has its default.
            del fields[name]
            continue
        try:
            fields[name] = msgspec.json.decode(fields[name])
        except (msgspec.DecodeError, RecursionError):
            raise InvalidInput(f"{name} must be finite numbers.", name) from None
    return fields


def _from_arrow(settings: Settings, body: memoryview) -> Block:
    from ainode.http.arrow_embeddings import read_rows

    return _block(read_rows(body, settings))


def _block(rows: Iterator[dict[str, Any]]) -> Block:
    given: list[InputEmbeddings] = []
    while True:
        with at_position(len(given)):
            if (row := next(rows, None)) is None:
                return block_of_embeddings(given)
            given.append(InputEmbeddings(**row))
            check_id(given[-1].id)
