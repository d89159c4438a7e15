"""How `detect_anomalies` does on two labelled series of the Numenta Anomaly Benchmark (NAB), false alarms included.

Usage: scripts/benchmark anomalies FOLDER, where FOLDER holds the two CSV files named below. They and their
windows (labels/combined_windows.json) are from https://github.com/numenta/NAB, under the MIT licence.
"""

import argparse
import asyncio
from pathlib import Path

import numpy as np
import pandas as pd

from ainode.config import load_settings
from ainode.forecasts import DEFAULT_MODEL
from ainode.node.node import Node
from ainode.tables import Layout, detect_anomalies_frame

WINDOWS = {
    "machine_temperature_system_failure.csv": [
        ("2013-12-10 06:25", "2013-12-12 05:35"),
        ("2013-12-15 17:50", "2013-12-17 17:00"),
        ("2014-01-27 14:20", "2014-01-29 13:30"),
        ("2014-02-07 14:55", "2014-02-09 14:05"),
    ],
    "ec2_disk_write_bytes_1ef3de.csv": [("2014-03-10 01:29", "2014-03-11 16:49")],
}
THRESHOLDS = (1, 2, 4)
SAME_ALARM = pd.Timedelta("1h")


def report(name: str, points: pd.DataFrame) -> None:
    judged = points.dropna(subset="score")
    windows = [judged["timestamp"].between(start, end) for start, end in WINDOWS[name]]
    labelled = np.any(windows, axis=0)
    for threshold in THRESHOLDS:
        flagged = judged["score"] > threshold
        found = sum((flagged & window).any() for window in windows)
        strays = judged["timestamp"][flagged & ~labelled]
        alarms = len(strays) - (strays.diff() <= SAME_ALARM).sum()
        inside, outside = (f"{flagged[part].sum()} of {part.sum():,}" for part in (labelled, ~labelled))
        print(f"| {name} | {threshold} | {found} of {len(windows)} | {inside} | {outside} | {alarms} |", flush=True)


async def main(folder: Path, model: str, horizon: int, precision: str | None) -> None:
    print("| Series | Score above | Windows found | Points flagged inside | Points flagged outside | False alarms |")
    print("|---|---|---|---|---|---|")
    node = Node(load_settings(precision=precision))
    await node.start()
    try:
        for name in WINDOWS:
            frame, layout = pd.read_csv(folder / name), Layout(freq="5min", aggregate="mean")
            report(name, await detect_anomalies_frame(node, frame, model=model, horizon=horizon, layout=layout))
    finally:
        await node.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--horizon", type=int, default=48, help="steps that each forecast judges")
    parser.add_argument("--precision")
    asyncio.run(main(**vars(parser.parse_args())))
