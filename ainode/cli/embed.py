"""`ainode embed`."""

from typing import Annotated, cast

from ainode.backend import EmbeddingBackend
from ainode.cli.files import File, ModelFlag, Shared, file_command, flag, session
from ainode.embeddings import use_of
from ainode.errors import InvalidInput
from ainode.forecasts import DEFAULT_MODEL


@file_command
async def embed(
    shared: Shared,
    file: File,
    model: ModelFlag = DEFAULT_MODEL,
    per: Annotated[str, flag("One vector for each series, or for each of its patches.", "series|patch")] = "series",
    neighbours: Annotated[
        int | None, flag("List each series' N most similar ones instead.", "N", "--neighbours", "--neighbors")
    ] = None,
) -> None:
    """Print a vector for each series in a file, or its nearest neighbours, as CSV."""
    if shared.plot:
        raise InvalidInput("embed draws no plot.", "plot")
    use = use_of(per, "output")
    async with session(shared, file, [model]) as (backend, (frame, layout, _)):
        from ainode.tables.embeddings import embed_frame
        from ainode.tables.files.writing import write_table

        node = cast(EmbeddingBackend, backend)
        result = await embed_frame(
            node, frame, use=use, neighbours=neighbours, model=model, options=shared.options, layout=layout
        )
    write_table(result, shared.output)
