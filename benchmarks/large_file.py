"""Time and peak memory of the file commands on ten million rows: `scripts/benchmark large_file`. Linux only.

The model is the tiny Chronos-2, on a node of its own, so the memory is that of the command alone.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb

from benchmarks.workloads import processor, table
from tests.support.nodes import make_home
from tests.support.server import Server

NUM_SERIES, LENGTH = 2000, 5000
ROWS = f"""
SELECT 'meter-' || meter AS meter, TIMESTAMP '2024-01-01' + to_hours(hour) AS time,
    round(100 + 20 * sin(hour * pi() / 12 + meter) + 5 * random(), 2) AS load
FROM range({LENGTH}) hours(hour), range({NUM_SERIES}) meters(meter)
"""
RUNS = [
    ("forecast", "csv", ["--horizon", "24"]),
    ("forecast", "parquet", ["--horizon", "24"]),
    ("backtest", "csv", ["--horizon", "24"]),
    ("anomalies", "csv", ["--horizon", "512"]),
]
# A child's rusage starts from its parent's peak, so the command reports its own.
COMMAND = """
import atexit
from ainode.cli import main
from benchmarks.workloads import peak_mib
atexit.register(lambda: print(peak_mib()))
main()
"""


def main():
    rows = []
    with tempfile.TemporaryDirectory() as scratch, Server(make_home(Path(scratch, "home"))) as server:
        common = ["--model", "chronos2_tiny", "--url", server.url, "--quiet", "--output", f"{scratch}/out.parquet"]
        for suffix in ("csv", "parquet"):
            duckdb.sql(f"COPY ({ROWS}) TO '{scratch}/meters.{suffix}'")
        for command, suffix, flags in RUNS:
            file, start = Path(scratch, f"meters.{suffix}"), time.perf_counter()
            peak = subprocess.check_output([sys.executable, "-c", COMMAND, command, file, *flags, *common])
            size = f"{suffix}, {file.stat().st_size / 2**20:.0f} MiB"
            rows.append(
                [f"`{command} {' '.join(flags)}`", size, f"{time.perf_counter() - start:.0f}", round(float(peak))]
            )
    print(f"{processor()}\n\n{table(['Command', 'File', 'Seconds', 'Peak MiB'], rows)}")


if __name__ == "__main__":
    main()
