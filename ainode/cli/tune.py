"""`ainode tune`."""

from dataclasses import asdict
from typing import Annotated, cast

import typer

from ainode.api.tuning import tune_data
from ainode.cli.files import File, ModelFlag, Shared, file_command, flag, progress_bar, session
from ainode.errors import InvalidInput
from ainode.forecasts import DEFAULT_MODEL
from ainode.tuning import (
    DEFAULT_CONTEXT,
    DEFAULT_LEARNING_RATE,
    DEFAULT_RANK,
    DEFAULT_STEPS,
    TuningBackend,
    TuningRequest,
)


@file_command
async def tune(
    shared: Shared,
    file: File,
    horizon: Annotated[int, flag("How many steps ahead the tuned model will forecast.", "N")],
    save_as: Annotated[str, flag("The id of the tuned model.", "NEW_ID")],
    model: ModelFlag = DEFAULT_MODEL,
    steps: Annotated[int, flag("Training steps.", "N")] = DEFAULT_STEPS,
    seed: Annotated[int, flag("The same seed gives the same model.", "N")] = 0,
    learning_rate: Annotated[float, flag("At its peak.", "RATE")] = DEFAULT_LEARNING_RATE,
    batch_size: Annotated[int | None, flag("Windows in each step. [default: by their size]", "N")] = None,
    context_length: Annotated[int | None, flag(f"History in each window. [default: {DEFAULT_CONTEXT}]", "N")] = None,
    rank: Annotated[int | None, flag(f"Of the adapter. [default: {DEFAULT_RANK}]", "N")] = None,
    holidays: Annotated[str | None, flag("Use public holidays as a covariate, such as US.", "COUNTRY")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Let NEW_ID be a registered model.")] = False,
) -> None:
    """Tune a model on the series in a file, and register the result under a new id."""
    if shared.plot:
        raise InvalidInput("tune draws no plot.", "plot")
    request = TuningRequest(
        (), horizon, save_as, model, steps, seed, learning_rate, batch_size, context_length, rank, replace=replace
    ).with_options(shared.options)
    async with session(shared, file, []) as (backend, (frame, layout, _)):
        with progress_bar(shared, "Tuning", "steps") as progress:
            result = await tune_data(cast(TuningBackend, backend), request, frame, layout, holidays, progress)
    typer.echo(f"Held-out {result.loss_name}: {result.loss_before:.6g} before, {result.loss_after:.6g} after.")
    typer.echo(result.summary)
    if shared.output:
        import pandas as pd

        from ainode.tables.files.writing import write_table

        write_table(pd.DataFrame([asdict(result)]), shared.output)
