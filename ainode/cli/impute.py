"""`ainode impute`."""

from typing import Annotated

from ainode.cli.files import File, ModelFlag, Shared, file_command, flag, levels, progress_bar, session
from ainode.errors import InvalidInput
from ainode.forecasts import DEFAULT_MODEL


@file_command
async def impute(
    shared: Shared,
    file: File,
    model: ModelFlag = DEFAULT_MODEL,
    quantiles: Annotated[list[str] | None, flag("Of the filled values, such as 0.1,0.9.", "LEVELS")] = None,
) -> None:
    """Fill the empty cells and missing rows of a file, and print CSV with a column that marks them."""
    if shared.plot:
        raise InvalidInput("impute draws no plot.", "plot")
    asked = levels(quantiles)
    async with session(shared, file, [model]) as (backend, (frame, layout, _)):
        from ainode.tables.files.writing import write_table
        from ainode.tables.gaps import impute_frame

        with progress_bar(shared) as progress:
            result = await impute_frame(
                backend, frame, model=model, quantiles=asked, options=shared.options, layout=layout, progress=progress
            )
    write_table(result, shared.output)
