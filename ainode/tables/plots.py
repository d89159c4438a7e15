"""Draws results, one panel for each series: its history, the forecast and the interval."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Callable
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from ainode import notes
from ainode.analysis.backtest import BASELINE
from ainode.analysis.failures import Failures
from ainode.atomic import atomic_write
from ainode.errors import InvalidInput
from ainode.tables.layout import Layout, names
from ainode.tables.panel import Panel
from ainode.tables.sensor_panel import sensor_panel

MAX_PANELS, LEGEND_COLUMNS = 8, 5
INK, ALARM, GREY = "#30343b", "#d1342f", "#8b9098"
COLOURS = ("#1668c4", "#e07b12", "#1a936f", "#8e4ec6", "#c2377c")
KIND_COLOURS = {"spike": ALARM, "level shift": COLOURS[1], "noise": COLOURS[3], "frozen": COLOURS[0]}
STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0.01,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.titlesize": 10,
    "axes.formatter.useoffset": False,
    "grid.color": "#eceef1",
    "lines.linewidth": 1.2,
    "legend.frameon": False,
    "agg.path.chunksize": 10_000,
}
DATE_LABELS = {
    "formats": ["%Y", "%b", "%d %b", "%H:%M", "%H:%M", "%S.%f"],
    "zero_formats": ["", "%Y", "%d %b", "%d %b", "%H:%M", "%H:%M"],
    "offset_formats": ["", "%Y", "%Y", "%Y", "%d %b %Y", "%d %b %Y %H:%M"],
}
"""For ticks of years, months, days, hours, minutes and seconds."""

Draw = Callable[[Axes, pd.DataFrame, pd.Series], None]
"""Given one series' rows of a result and its history, both indexed by time."""


def plot_forecast(frame: pd.DataFrame, layout: Layout, result: pd.DataFrame, title: str, path: Path) -> None:
    def draw(axes: Axes, rows: pd.DataFrame, history: pd.Series) -> None:
        axes.plot(history.tail(max(60, 4 * len(rows))), color=INK, label="History")
        axes.axvline(history.index[-1], color=GREY, linewidth=0.8, linestyle=":")
        _draw_forecast(axes, rows, COLOURS[0], "Forecast")

    _plot(Panel(frame, layout, failures=Failures("skip")), result, draw, title, path)


def plot_backtest(frame: pd.DataFrame, layout: Layout, result: pd.DataFrame, title: str, path: Path) -> None:
    def draw(axes: Axes, rows: pd.DataFrame, history: pd.Series) -> None:
        tested = int((history.index >= rows.index.min()).sum())
        axes.plot(history.tail(max(40, tested * 3 // 2)), color=INK, label="Actual")
        for at, (model, made) in enumerate(rows.groupby("model", sort=False)):
            for _, window in made.groupby("cutoff"):
                if model == BASELINE:
                    axes.plot(window["forecast"], color=GREY, linewidth=0.8, linestyle="--", label="Seasonal naive")
                else:
                    shown = window if at == 0 else window[["forecast"]]
                    _draw_forecast(axes, shown, COLOURS[at % len(COLOURS)], str(model), max_bands=1)

    _plot(Panel(frame, layout, failures=Failures("skip")), result, draw, title, path)


def plot_anomalies(frame: pd.DataFrame, layout: Layout, result: pd.DataFrame, title: str, path: Path) -> None:
    def draw(axes: Axes, rows: pd.DataFrame, history: pd.Series) -> None:
        axes.plot(rows["actual"], color=INK, linewidth=0.7, label="Actual")
        band = rows.index, rows["lower"], rows["upper"]
        axes.fill_between(*band, color=COLOURS[0], alpha=0.25, linewidth=0, label="Expected interval")
        flagged = rows[rows["anomaly"]]
        size = 5 * np.minimum(flagged["score"], 6)
        axes.scatter(flagged.index, flagged["actual"], size, ALARM, linewidths=0, zorder=3, label="Anomaly")

    _plot(Panel(frame, layout, failures=Failures("skip")), result, draw, title, path)


def plot_events(frame: pd.DataFrame, layout: Layout, result: pd.DataFrame, title: str, path: Path) -> None:
    def draw(axes: Axes, rows: pd.DataFrame, history: pd.Series) -> None:
        axes.plot(history, color=INK, linewidth=0.7, label="Actual")
        starts, ends = (_drawable(pd.Index(rows[name])) for name in ("start", "end"))
        for start, end, kind in zip(starts, ends, rows["kind"], strict=True):
            axes.axvspan(start, end, color=KIND_COLOURS[kind], alpha=0.35, linewidth=2, label=kind.capitalize())

    with notes.collected():  # Drop the notes, which the search for events has already made.
        panel = sensor_panel(frame, layout, Failures("skip"))
    _plot(panel, result, draw, title, path)


def _draw_forecast(axes: Axes, rows: pd.DataFrame, colour: str, label: str, max_bands: int = 3) -> None:
    """Quantiles are paired from the outside in. One that is left over is a line."""
    levels = sorted((float(name[1:]), name) for name in rows.columns if re.fullmatch(r"q\d[-\d.e]*", str(name)))
    axes.plot(rows["forecast"], color=colour, linewidth=1.6, marker="o" if len(rows) < 4 else None, label=label)
    for at in range(min(len(levels) // 2, max_bands)):
        (low, lower), (high, upper) = levels[at], levels[-1 - at]
        name = f"{100 * low:g}% to {100 * high:g}% quantile"
        width = 6 if len(rows) == 1 else 0
        axes.fill_between(
            rows.index, rows[lower], rows[upper], color=colour, alpha=0.2 + 0.06 * at, lw=width, label=name
        )
    if len(levels) == 1:
        axes.plot(rows[levels[0][1]], color=colour, linestyle="--", label=f"{100 * levels[0][0]:g}% quantile")


def _plot(panel: Panel, result: pd.DataFrame, draw: Draw, title: str, path: Path) -> None:
    ids, total = names(panel.layout.id), len(panel.keys) * len(panel.targets)
    count = min(total, MAX_PANELS)
    columns = 1 if count <= 4 else 2
    rows = math.ceil(count / columns)
    with mpl.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure((9 if columns == 1 else 12, 1.6 + 2 * rows), dpi=130)
        for number in range(count):
            group, target = divmod(number, len(panel.targets))
            key, name = panel.keys.iloc[group], panel.targets[target]
            # A result starts with the ids and the time, under other names if theirs clash with its own.
            chosen = np.all([np.ones(len(result)), *(result.iloc[:, at] == key.iloc[at] for at in range(len(ids)))], 0)
            if len(panel.targets) > 1:
                chosen &= (result["target"] == name).to_numpy()
            made = result[chosen].set_axis(_drawable(pd.Index(result[result.columns[len(ids)]][chosen])))
            history = panel.history(group, target)
            axes = figure.add_subplot(rows, columns, number + 1)
            if len(made):  # A series that was skipped has no rows.
                draw(axes, made, history.set_axis(_drawable(history.index)))
            axes.set(title=" / ".join(map(str, key))[:80], ylabel=str(name)[:40])
            axes.yaxis.get_offset_text().set_horizontalalignment("right")  # A factor such as 1e6 would cover the title.
            if panel.calendar.axis.numeric:
                axes.set_xlabel(str(panel.layout.time))
                axes.xaxis.set_major_formatter(ScalarFormatter(useOffset=False))
            else:
                locator, zone = axes.xaxis.get_major_locator(), panel.calendar.axis.zone
                dates = ConciseDateFormatter(locator, zone, **DATE_LABELS)  # type: ignore[no-untyped-call]
                axes.xaxis.set_major_formatter(dates)
        drawn = (zip(*each.get_legend_handles_labels(), strict=True) for each in figure.axes)
        legend = {label: handle for pairs in drawn for handle, label in pairs}
        figure.legend(legend.values(), legend, loc="lower center", ncols=min(len(legend), LEGEND_COLUMNS) or 1)
        shown = f" (the first {count} of {total:,} series)" if count < total else ""
        figure.suptitle(title + shown, x=0.01, horizontalalignment="left", fontsize=12, fontweight="bold")
        _set_margins(figure, rows, columns, legend_rows=math.ceil(len(legend) / LEGEND_COLUMNS))
        try:
            with atomic_write(path) as draft:
                figure.savefig(draft)
        except OSError as error:
            raise InvalidInput(f"Cannot write {path}: {error.strerror or error}", "plot") from None


def _set_margins(figure: Figure, rows: int, columns: int, legend_rows: int) -> None:
    """In inches, with room for the longest labels. Having matplotlib measure the labels would double a plot's time."""
    width, height = figure.get_size_inches()
    left, right, top, bottom, across, between = 0.95, 0.3, 0.7, 0.55 + 0.22 * legend_rows, 1.1, 0.75
    panel_width = (width - left - right - across * (columns - 1)) / columns
    panel_height = (height - top - bottom - between * (rows - 1)) / rows
    sides = left / width, bottom / height, 1 - right / width, 1 - top / height
    figure.subplots_adjust(*sides, wspace=across / panel_width, hspace=between / panel_height)


def _drawable(times: pd.Index) -> pd.Index:
    return times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
