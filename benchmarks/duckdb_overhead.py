"""Throughput of DuckDB's `forecast` beside `Forecaster.forecast`, on one node with its caches off.

Usage: scripts/benchmark duckdb_overhead. Each round makes new series and gives them to both, taking turns to go
first. Each side starts from its own kind of table and ends with a data frame.
"""

import argparse
import statistics
import time

import duckdb
import numpy as np
import pandas as pd

from ainode import Forecaster
from ainode.sql import register

QUANTILES = [0.1, 0.9]
QUERY = "FROM forecast('meters', 'time', 'load', ?, id := 'meter', model := ?, quantiles := ?)"


def make_frame(random: np.random.Generator, num_series: int, context: int) -> pd.DataFrame:
    phases = random.uniform(0, 2 * np.pi, (num_series, 1))
    load = np.sin(np.arange(context) * np.pi / 12 + phases) + random.normal(0, 0.2, (num_series, context))
    meters = np.repeat([f"meter {number:05}" for number in range(num_series)], context)
    times = np.tile(pd.date_range("2024-01-01", periods=context, freq="h"), num_series)
    return pd.DataFrame({"meter": meters, "time": times, "load": load.ravel()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"series": 64, "context": 512, "horizon": 96, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--model", default="chronos2")
    parser.add_argument("--precision", default="auto")
    asked = parser.parse_args()
    no_caches = {"result_cache_mib": 0, "prefix_cache_mib": 0, "share_identical_requests": False}
    columns = {"id": "meter", "time": "time", "targets": "load"}
    random = np.random.default_rng()
    with Forecaster(precision=asked.precision, **no_caches) as forecaster, duckdb.connect() as db:
        db.execute("SET enable_progress_bar = false")
        register(db, forecaster)
        sides = {
            "Python": lambda frame: forecaster.forecast(
                frame, asked.horizon, model=asked.model, quantiles=QUANTILES, **columns
            ),
            "DuckDB": lambda _: db.execute(QUERY, [asked.horizon, asked.model, QUANTILES]).df(),
        }
        rates: dict[str, list[float]] = {name: [] for name in sides}
        for number in range(1 + asked.rounds):
            frame, made = make_frame(random, asked.series, asked.context), []
            db.execute("DROP TABLE IF EXISTS meters")
            db.from_df(frame).create("meters")
            for name in sorted(sides, reverse=number % 2 == 1):
                start = time.perf_counter()
                made.append(sides[name](frame))
                if number:  # The first round loads the model.
                    rates[name].append(asked.series / (time.perf_counter() - start))
            pd.testing.assert_frame_equal(*made, check_dtype=False, atol=0.2)

    print(f"{asked.model}, {asked.series} series, {asked.context} -> {asked.horizon}, precision {asked.precision}")
    for name, each in rates.items():
        print(f"{name}: {statistics.median(each):.1f} series/s (from {min(each):.1f} to {max(each):.1f})")
    print(f"DuckDB / Python: {statistics.median(np.divide(rates['DuckDB'], rates['Python'])):.3f}")


if __name__ == "__main__":
    main()
