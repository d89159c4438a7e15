"""What the commands that work on a file share: their flags, their node and their progress bar."""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
import shlex
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ainode import notes
from ainode.analysis.plan import NO_PLAN, ForecastPlan, Keyword
from ainode.analysis.running import deadline
from ainode.api.backends import create_backend
from ainode.backend import Backend
from ainode.config import PRECISIONS
from ainode.errors import InvalidInput
from ainode.node.threads import in_thread
from ainode.options import number, parsed, quantile_level, split_options
from ainode.tables import Layout, Progress
from ainode.tables.files.flags import flag_of, layout_of
from ainode.tables.files.flags import split as split
from ainode.tables.layout import AGGREGATES, DATE_ORDERS, FILLS

if TYPE_CHECKING:
    from ainode.tables.files.reading import Table
    from ainode.tables.files.typed import Dialect

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx")
PLOT_SUFFIXES = (".png", ".svg", ".pdf")
QUIET_START_S = 2
LOG_INTERVAL_S = 5


def flag(help: str, metavar: str, *names: str) -> Any:
    return typer.Option(*names, help=help, metavar=metavar)


File = Annotated[Path, typer.Argument(metavar="FILE", help="CSV, TSV, Parquet or xlsx; - for standard input.")]
ModelFlag = Annotated[str, flag("See `ainode models list`.", "ID", "--model", "-m")]


class FlagLayout(Layout):
    def spell(self, **settings: object) -> str:
        words = [(flag_of(name).replace("_", "-"), value) for name, value in settings.items()]
        return " ".join(
            f"--{name}" if value is True else f"--{name} {shlex.quote(str(value))}" for name, value in words
        )


@dataclass(frozen=True)
class Shared:
    """Each field is a flag of every file command."""

    output: Annotated[Path | None, flag(f"Write to a {', '.join(TABLE_SUFFIXES)} file.", "FILE", "--output", "-o")] = (
        None
    )
    plot: Annotated[Path | None, flag(f"Draw the result in a {', '.join(PLOT_SUFFIXES)} file.", "FILE")] = None
    option: Annotated[list[str] | None, flag("An option of the model, such as seed=1.", "NAME=VALUE")] = None
    time: Annotated[str | None, flag("The time column, or its parts; '' for none.", "COLUMNS", "--time")] = None
    id: Annotated[list[str] | None, flag("The columns that tell series apart; '' for none.", "COLUMNS")] = None
    target: Annotated[list[str] | None, flag("The columns to forecast.", "COLUMNS")] = None
    past_covariates: Annotated[list[str] | None, flag("Known up to the last value.", "COLUMNS")] = None
    future_covariates: Annotated[list[str] | None, flag("Known over the horizon too.", "COLUMNS")] = None
    categorical: Annotated[list[str] | None, flag("Covariates whose numbers are only labels.", "COLUMNS")] = None
    joint: Annotated[bool, typer.Option("--joint", help="Let the targets of an id inform each other.")] = False
    freq: Annotated[str | None, flag("Such as 5min, h, D, B, W, MS or QE.", "FREQUENCY")] = None
    aggregate: Annotated[str | None, flag(f"For rows on one step: {', '.join(AGGREGATES)}.", "HOW")] = None
    fill: Annotated[str | None, flag("A period without rows. [default: zero in a sum]", "|".join(FILLS))] = None
    missing: Annotated[list[str] | None, flag("Codes for a missing value, such as -999.", "CODES")] = None
    across: Annotated[bool, typer.Option("--across", help="The header counts times, as in d1, d2.")] = False
    timezone: Annotated[str | None, flag("Such as Europe/Berlin.", "ZONE")] = None
    date_order: Annotated[str | None, flag("How to read 01/02/03.", "|".join(DATE_ORDERS))] = None
    decimal: Annotated[str | None, flag("The decimal mark.", ".|,")] = None
    encoding: Annotated[str | None, flag("Of text that is not Unicode, such as cp1252.", "NAME")] = None
    sheet: Annotated[str | None, flag("The worksheet of an xlsx file.", "NAME")] = None
    timeout_s: Annotated[float | None, flag("Give up after this long. [default: never]", "SECONDS")] = None
    url: Annotated[str | None, flag("Use this running node instead of starting one.", "URL", "--url")] = None
    api_key: Annotated[str | None, typer.Option(envvar="AINODE_API_KEY", metavar="KEY", help="For --url.")] = None
    precision: Annotated[str | None, flag(f"{', '.join(PRECISIONS)}. [default: auto]", "NAME")] = None
    home: Annotated[Path | None, flag("Holds the registered models. [default: ~/.local/share/ainode]", "DIR")] = None
    config: Annotated[Path | None, flag("[default: conf/iotdb-ainode.properties in the home]", "FILE")] = None
    ray_address: Annotated[str | None, flag("Run the models on this Ray cluster.", "ADDRESS")] = None
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress and no summary.")] = False

    def __post_init__(self) -> None:
        check_output("--output", self.output, TABLE_SUFFIXES)
        check_output("--plot", self.plot, PLOT_SUFFIXES)
        if self.timeout_s is not None:
            parsed("--timeout-s", number(above=0, below=1e7), self.timeout_s)
        if self.url and (self.precision or self.home or self.config or self.ray_address):
            raise InvalidInput("A node at --url has its own --precision, --home, --config and --ray-address.", "url")

    @property
    def backend_settings(self) -> dict[str, Any]:
        """The arguments of `create_backend` and of `Forecaster`."""
        if self.url:
            return {"url": self.url, "api_key": self.api_key}
        names = "home", "config", "precision", "ray_address"
        return {"url": None} | {name: getattr(self, name) for name in names}

    @property
    def options(self) -> dict[str, str]:
        return split_options(",".join(self.option or ()))

    @property
    def layout(self) -> Layout:
        return layout_of(vars(self), FlagLayout)

    @property
    def dialect(self) -> Dialect:
        from ainode.tables.files.typed import Dialect

        return Dialect(self.encoding, self.sheet)


def file_command(run: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    """A Typer command from a coroutine, with the fields of `Shared` as flags in place of its first parameter.

    A parameter `plan` becomes the flags of the `ForecastPlan` that apply to the analysis of the command's name.
    """
    _, *own = inspect.signature(run, eval_str=True).parameters.values()
    analysis: Any = run.__name__ if any(parameter.name == "plan" for parameter in own) else None
    own = [parameter for parameter in own if parameter.name != "plan"]
    own += [_plan_flag(*pair) for pair in ForecastPlan.keywords(analysis, tables=True).items()]
    common = inspect.signature(Shared, eval_str=True).parameters

    async def run_in_time(shared: Shared, **given: Any) -> None:
        async with deadline(shared.timeout_s):
            await run(shared, **given)

    def command(**given: Any) -> None:
        shared = Shared(**{name: given.pop(name) for name in common})
        if analysis:
            given["plan"] = ForecastPlan.take(given, analysis, tables=True)
        with notes_on_stderr(shared.quiet):
            asyncio.run(run_in_time(shared, **given))

    functools.update_wrapper(command, run, ("__name__", "__doc__"), ())
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*own, *common.values())]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _plan_flag(name: str, keyword: Keyword) -> inspect.Parameter:
    option = flag(keyword.help, keyword.metavar, f"--{name.replace('_', '-')}")
    kind: Any = {str: str | None, bool: bool, list: list[str] | None}[keyword.kind]
    if keyword.kind is list:
        option.callback = split
    default = getattr(NO_PLAN, name) if keyword.kind is not list else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option])


@asynccontextmanager
async def session(
    shared: Shared,
    file: Path,
    models: list[str],
    future: Path | None = None,
    also_written: Path | None = None,
    among_ids: tuple[str, ...] = (),
) -> AsyncIterator[tuple[Backend, Table]]:
    """A node and the file's table. The node starts, and loads the first model, while the file is read."""
    for path, read in itertools.product((shared.output, shared.plot, also_written), (file, future)):
        if path and read and path.exists() and read.exists() and path.samefile(read):
            raise InvalidInput(f"{path} is the input, and would be overwritten.", "output")
    backend = create_backend(**shared.backend_settings)
    loading = None
    try:
        await backend.start()
        for model in models:
            await backend.capabilities(model)
        if models and not shared.url:
            loading = asyncio.create_task(backend.load_model(models[0]))
            await asyncio.sleep(0)
        yield backend, await in_thread(_read, shared, file, future, among_ids)
    finally:
        if loading:
            loading.cancel()  # A failed load needs no report here: the forecast raises the same error.
            await asyncio.gather(loading, return_exceptions=True)
        await backend.close()


@contextmanager
def progress_bar(shared: Shared, doing: str = "Forecasting", unit: str = "forecasts") -> Iterator[Progress | None]:
    """Show progress as a bar on a terminal, and as a line every few seconds when standard error is redirected."""
    from rich.console import Console
    from rich.progress import Progress as Bar

    console = Console(stderr=True)
    next_line = time.monotonic() + QUIET_START_S
    bar = Bar(console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(doing, total=None)

    def report(done: int, total: int) -> None:
        nonlocal next_line
        bar.update(task, completed=done, total=total)
        if not done or time.monotonic() < next_line:
            return
        if console.is_terminal:
            bar.start()  # Not before the first result, so that it does not draw over a download's bar.
        elif done < total:
            typer.echo(f"{done:,} of {total:,} {unit}", err=True)
            next_line = time.monotonic() + LOG_INTERVAL_S

    try:
        yield None if shared.quiet else report
    finally:
        if console.is_terminal:
            bar.stop()


def levels(spelled: list[str] | None) -> list[float]:
    return [parsed("--quantiles", quantile_level, level) for level in split(spelled)]


def check_output(name: str, path: Path | None, suffixes: tuple[str, ...]) -> None:
    """Refuse an output path that cannot be used, before any time is spent on forecasts."""
    if path and path.suffix.lower() not in suffixes:
        raise InvalidInput(f"{name} must end in one of {', '.join(suffixes)}, and {path} does not.", "output")
    if path and not path.parent.is_dir():
        raise InvalidInput(f"Cannot write {path}: there is no folder {path.parent}.", "output")


def _read(shared: Shared, file: Path, future: Path | None, among_ids: tuple[str, ...]) -> Table:
    from ainode.tables.files.reading import read_table

    table = read_table(file, replace(shared.layout, among_ids=among_ids), shared.dialect, future)
    if shared.plot:
        # This import is slow, so it is done now, while the pool is still starting.
        import_module("ainode.tables.plots")
    return table


def notes_on_stderr(quiet: bool) -> AbstractContextManager[None]:
    """Print each note once, so that the user can notice a wrong guess."""
    shown: set[notes.Note] = set()

    def show(note: notes.Note) -> None:
        if note not in shown and (note.level == "warning" or not quiet):
            shown.add(note)
            typer.echo(f"Warning: {note.text}" if note.level == "warning" else note.text, err=True)

    return notes.listening(show)
