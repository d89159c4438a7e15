"""One hundred series through a real IoTDB."""

import shutil
import time

from ainode.config import Settings
from ainode.node.catalogue.catalogue import Catalogue
from benchmarks.serving import DEFAULTS
from benchmarks.workloads import ONE_CALL, fresh_series
from tests.support.iotdb import CONFIG_NODE, Cluster
from tests.support.nodes import NO_CACHES
from tests.support.server import Server
from tests.support.waiting import eventually

NUM_SERIES = 100


def partitioned(cluster, model, _):
    cluster.sql("CREATE DATABASE speed", "table")
    cluster.sql("CREATE TABLE speed.meters (meter STRING TAG, reading DOUBLE FIELD)", "table")
    for meter in range(NUM_SERIES):
        rows = ", ".join(f"({t}, 'm{meter}', {value})" for t, value in enumerate(fresh_series(ONE_CALL.context)))
        cluster.sql(f"INSERT INTO speed.meters (time, meter, reading) VALUES {rows}", "table")
    table = "(SELECT time, meter, reading FROM speed.meters) PARTITION BY meter ORDER BY time"
    statement = (
        f"SELECT * FROM FORECAST(model_id => '{model}', targets => {table}, output_length => {ONE_CALL.horizon})"
    )
    return "one `FORECAST ... PARTITION BY`", "table", [statement]


def one_by_one(cluster, model, home):
    """For a release without FORECAST. It makes the same calls in the same order, but parses a statement for each."""
    cluster.sql(f"CREATE MODEL created USING URI 'file://{Catalogue(Settings(home)).fetch(model).folder}'")
    eventually(lambda: "ACTIVE" in cluster.sql("SHOW MODELS created").column("State"))
    statements = []
    for meter in range(NUM_SERIES):
        cluster.sql(f"CREATE TIMESERIES root.speed.m{meter}.reading WITH DATATYPE=DOUBLE")
        rows = ", ".join(f"({t}, {value})" for t, value in enumerate(fresh_series(2880)))  # It takes no other length.
        cluster.sql(f"INSERT INTO root.speed.m{meter} (time, reading) VALUES {rows}")
        query = f"SELECT reading FROM root.speed.m{meter}"
        statements.append(f'CALL INFERENCE(created, "{query}", context_length={ONE_CALL.context})')
    return f"{NUM_SERIES} `CALL INFERENCE`s in turn, as it has no `FORECAST`", "tree", statements


def measure(home, model):
    if not (shutil.which("java") and shutil.which("mvn")):
        return {"error": "it needs Java and Maven"}
    cluster = Cluster()
    cluster.start()
    try:
        with Server(home, "--join", CONFIG_NODE, iotdb_version=cluster.version, **DEFAULTS | NO_CACHES):
            eventually(lambda: any("Running" in row for row in cluster.sql("SHOW AINODES").rows))
            how, dialect, statements = (partitioned if cluster.release >= (2, 0, 8) else one_by_one)(
                cluster, model, home
            )
            with cluster.session(dialect) as run:
                for _ in range(2):  # The first pass loads the model and warms the JVM.
                    start = time.perf_counter()
                    num_rows = sum(len(run(statement).rows) for statement in statements)
                    seconds = time.perf_counter() - start
    finally:
        cluster.stop()
    if num_rows != NUM_SERIES * ONE_CALL.horizon:
        raise RuntimeError(f"expected {NUM_SERIES * ONE_CALL.horizon} rows, got {num_rows}")
    return {"model": model, "version": cluster.version, "how": how, "series": NUM_SERIES, "seconds": seconds}
