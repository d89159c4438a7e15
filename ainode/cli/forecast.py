"""`ainode forecast`."""

from pathlib import Path
from typing import Annotated

from ainode.analysis.plan import ForecastPlan
from ainode.analysis.running import forecaster
from ainode.cli.files import File, ModelFlag, Shared, file_command, flag, levels, progress_bar, session
from ainode.errors import InvalidInput
from ainode.forecasts import DEFAULT_MODEL

PLOTTED_QUANTILES = [0.1, 0.9]


@file_command
async def forecast(
    shared: Shared,
    plan: ForecastPlan,
    file: File,
    horizon: Annotated[int, flag("How many steps to forecast.", "N")],
    model: ModelFlag = DEFAULT_MODEL,
    quantiles: Annotated[list[str] | None, flag("Such as 0.1,0.9.", "LEVELS")] = None,
    future: Annotated[Path | None, flag("The covariates' values over the horizon.", "FILE")] = None,
) -> None:
    """Forecast the series in a file, and print CSV."""
    asked = levels(quantiles)
    if shared.plot and plan.sum_over:
        raise InvalidInput("--plot draws the steps beside their history, so it cannot be used with --sum-over.", "plot")
    if shared.plot and plan.hierarchy:
        raise InvalidInput("--plot draws the file's own series, so it cannot be used with --hierarchy.", "plot")
    async with session(shared, file, [model], future, among_ids=plan.hierarchy) as (backend, (frame, layout, ahead)):
        from ainode.tables.files.writing import write_table
        from ainode.tables.frames import forecast_frame, quantile_column

        only_drawn = []
        if shared.plot and not asked and (await forecaster(backend, model, shared.options)).quantile_range:
            only_drawn = PLOTTED_QUANTILES
        with progress_bar(shared) as progress:
            result = await forecast_frame(
                backend,
                frame,
                horizon,
                model=model,
                quantiles=asked or only_drawn,
                options=shared.options,
                layout=layout,
                plan=plan,
                future=ahead,
                timeout_s=shared.timeout_s,
                progress=progress,
            )
    if shared.plot:
        from ainode.tables.plots import plot_forecast

        plot_forecast(frame, layout, result, f"Forecast by {model}", shared.plot)
    del frame, ahead  # A large input would otherwise stay in memory while the result is converted for writing.
    for level in only_drawn:
        del result[quantile_column(level)]
    write_table(result, shared.output)
