"""A real IoTDB cluster, and the answers expected through one.

$AINODE_IOTDB_VERSION and $AINODE_IOTDB_LIB are passed to scripts/iotdb as --version and --lib.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
from iotdb.Session import Session

from ainode import models
from tests.support import statistical
from tests.support.paths import CHRONOS2_TINY, MOIRAI2_TINY, ROOT, SUNDIAL_TINY, TIMER_TINY, TOTO_TINY, skip_outside_ci

CONFIG_NODE = "127.0.0.1:10710"
LONG_STEP_MS = 5000
"""So that a step has room for several requests even on a host that is very busy."""
WAVE = 10 + np.sin(np.arange(5760) / 7) + np.random.default_rng(0).normal(0, 0.1, 5760)

NEURAL = {
    "sundial": SUNDIAL_TINY,
    "timer_xl": TIMER_TINY,
    "chronos2": CHRONOS2_TINY,
    "moirai2": MOIRAI2_TINY,
    "toto": TOTO_TINY,
}
"""The checkpoint that stands in for each built-in model."""
STOCK_TYPES = {"sundial": "sundial", "timer_xl": "timer", "chronos2": "t5", "moirai2": "moirai", "toto": "toto"}
STOCK_TYPES |= dict.fromkeys((*statistical.FORECASTERS, *statistical.DETECTORS), "sktime")
NOT_REGISTERED = (
    "1504: Model [unknown] is not registered yet. You can use 'SHOW MODELS' to retrieve the available models."
)
NO_DEVICE = "1508: AIDevice ID [999] is not available. You can use 'SHOW AI_DEVICES' to retrieve the available devices."


@cache
def _direct(model):
    return models.load(NEURAL[model], precision="float32")


def assert_direct(result, model, values, horizon, truncated=False, **options):
    """`result` is what the model gives when called directly. IoTDB truncates the forecast of an integer column."""
    if model in NEURAL:
        expected = _direct(model).generate(values, horizon, **options).forecast
    else:
        expected = statistical.forecast(model, values, horizon, **options)
    assert np.shape(result) == expected.shape
    np.testing.assert_allclose(result, expected, atol=1e-3 * np.nanstd(values) + truncated, rtol=0)


class Result(NamedTuple):
    header: list
    rows: list

    def column(self, name):
        return np.array([row[self.header.index(name)] for row in self.rows])


class Cluster:
    def start(self, *flags):
        if lib := os.environ.get("AINODE_IOTDB_LIB"):
            flags = (*flags, "--lib", lib)
        for program in ("java",) if lib else ("java", "mvn"):
            if not shutil.which(program):
                skip_outside_ci(f"a real IoTDB needs `{program}` on the PATH")
        if version := os.environ.get("AINODE_IOTDB_VERSION"):
            flags = (*flags, "--version", version)
        self.version = re.match(r"IoTDB (\S+) is running", _script("start", *flags))[1]
        self.release = tuple(map(int, re.findall(r"\d+", self.version)))
        self._compact = "--compact" in flags

    def stop(self):
        _script("stop")

    @contextmanager
    def session(self, dialect="tree"):
        """Gives a function that runs one statement."""
        session = Session("127.0.0.1", 6667, "root", "root")
        session.sql_dialect = dialect
        session.open(self._compact)
        try:
            yield lambda statement: _result(session.execute_statement(statement))
        finally:
            session.close()

    def sql(self, statement, dialect="tree"):
        with self.session(dialect) as run:
            return run(statement)


def _script(*arguments):
    done = subprocess.run([sys.executable, ROOT / "scripts/iotdb", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _result(data):
    if data is None:
        return None
    header, rows = data.get_column_names(), []
    while data.has_next():
        record = data.next()
        row = [field.get_object_value(field.get_data_type()) for field in record.get_fields()]
        rows.append([record.get_timestamp(), *row] if len(row) < len(header) else row)
    data.close_operation_handle()
    return Result(header, rows)
