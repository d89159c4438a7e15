"""A real Ray cluster of several hosts, all on loopback, for tests and benchmarks."""

import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import psutil

LOOPBACK_ONLY = {
    # On any system, this has Ray take 127.0.0.1 for its own address rather than find a route to the internet.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}
"""For every process that imports Ray, before it does."""


class LoopbackCluster:
    """`with LoopbackCluster() as cluster:` starts a head with no processors. Use it from the main thread."""

    def __init__(self, **variables):
        """`variables` are for the hosts' environment."""
        self._variables = variables

    def __enter__(self):
        with ExitStack() as stack:
            # A short path, since Ray keeps its sockets there.
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            stack.enter_context(mock.patch.dict(os.environ, LOOPBACK_ONLY, RAY_TMPDIR=str(self.folder)))
            from ray._private import ray_constants
            from ray._private.node import Node
            from ray.cluster_utils import Cluster

            assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported without LOOPBACK_ONLY"
            self._cluster = Cluster(enable_token_auth=False)
            stack.callback(self._cluster.shutdown)
            # With the dashboard and usage statistics both off, its process would still ask the clouds' metadata
            # services where it runs, and report that statistics are off.
            with mock.patch.object(Node, "start_api_server"):
                quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
                self.add_host("head", num_cpus=0, include_dashboard=False, no_monitor=True, _system_config=quick)
            self.address = self._cluster.address
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_host(self, name, num_cpus=1, cores=None, **options):
        """Hosts of different names have different temporary folders and homes. `cores` pins all of its processes."""
        own = self.folder / name
        own.mkdir(exist_ok=True)
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores or allowed)
        try:
            return self._cluster.add_node(
                node_name=name,
                node_ip_address="127.0.0.1",
                num_cpus=num_cpus,
                resources={"TPU": 0},  # Where it finds one, Ray asks a metadata service about it.
                object_store_memory=80 * 2**20,
                include_log_monitor=False,
                env_vars={"TMPDIR": str(own), "IOTDB_AINODE_HOME": str(own / "home"), **self._variables},
                **options,
            )
        finally:
            os.sched_setaffinity(0, allowed)

    def kill_host(self, host):
        """With no goodbye."""
        processes = self._processes(host)
        self._cluster.remove_node(host, allow_graceful=False)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def pools(self, host):
        """The processes of the host's actors."""
        found = []
        for process in self._processes(host):
            with suppress(psutil.NoSuchProcess):
                if " ".join(process.cmdline()).startswith("ray::PoolWorker"):
                    found.append(process)
        return found

    def copies(self, host):
        """The weights that the host has been sent."""
        return sorted((self.folder / host._ray_params.node_name).glob("ainode-ray-*/*/model.safetensors"))

    def _processes(self, host):
        return psutil.Process(host.all_processes["raylet"][0].process.pid).children(recursive=True)
