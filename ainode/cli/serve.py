"""`ainode serve`: locks a home, runs a node with its Thrift and HTTP ports on one event loop, and drains it on exit."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer
import uvloop
from filelock import FileLock, Timeout

from ainode import __version__
from ainode.cli.logs import log_to_file, log_to_stderr
from ainode.config import PRECISIONS, Settings, load_settings
from ainode.engine.resources import keep_freed_memory, return_memory_when_idle
from ainode.errors import Unavailable

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)  # Scripts wait for the line that names the ports, whatever `ain_log_level` is.

PID_FILE = "ainode.pid"


def serve(
    home: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Holds conf/, data/ and logs/. [default: ~/.local/share/ainode]"),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="[default: conf/iotdb-ainode.properties in the home]")
    ] = None,
    thrift_port: Annotated[int | None, typer.Option(metavar="PORT", help="For IoTDB. [default: 10810]")] = None,
    http_port: Annotated[int | None, typer.Option(metavar="PORT", help="[default: 10811]")] = None,
    join: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="A ConfigNode of the cluster to join.")] = None,
    precision: Annotated[str | None, typer.Option(metavar="|".join(PRECISIONS), help="[default: auto]")] = None,
    ray_address: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run the pools on this Ray.")] = None,
) -> None:
    """Serve forecasts over Thrift and HTTP."""
    log_to_stderr()
    settings = load_settings(
        home,
        config,
        rpc_port=thrift_port,
        http_port=http_port,
        seed_config_node=join,
        precision=precision,
        ray_address=ray_address,
    )
    with _claim_home(settings):
        log_to_file(settings)
        _raise_open_file_limit(settings)
        # While a thread decodes a large body, the event loop waits this long for the GIL after each system call.
        sys.setswitchinterval(0.0005)
        keep_freed_memory(max_buffer_mib=16, max_kept_mib=48)
        # Arrow's own allocator keeps what each thread has freed, where no other thread can give it back.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
        return_memory_when_idle()
        uvloop.run(_run(settings))


async def _run(settings: Settings) -> None:
    stop_requests: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop_requests.put_nowait, None)

    # Imported here, so that `ainode --help` and a refused start do not wait for them.
    from ainode.http import HTTPFrontEnd
    from ainode.iotdb import IoTDBFrontEnd
    from ainode.node.node import Node

    node = Node(settings)
    http = HTTPFrontEnd(node)
    thrift = IoTDBFrontEnd(node, lambda: stop_requests.put_nowait(None))
    async with AsyncExitStack() as running:
        # The node closes before the ports, so that the errors which end its last requests still reach their callers.
        for part in (http, thrift, node):
            await part.start()
            running.push_async_callback(part.close)
        gc.freeze()
        log.info("ainode %s serves Thrift on port %d and HTTP at %s", __version__, thrift.port, http.url)

        await stop_requests.get()
        log.info("Stopping. Running requests have %g s to finish; another signal ends them", settings.drain_timeout_s)
        endings = [asyncio.create_task(node.drain()), asyncio.create_task(stop_requests.get())]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        for task in endings:
            task.cancel()
    log.info("Stopped")


def is_serving(settings: Settings) -> bool:
    """Goes by the pid file. Trying the lock could turn away a node that is starting at that moment."""
    try:
        os.kill(int((settings.system_dir / PID_FILE).read_text()), 0)
    except PermissionError:  # Another user's node.
        return True
    except (OSError, ValueError, OverflowError):
        return False
    return True


@contextmanager
def _claim_home(settings: Settings) -> Iterator[None]:
    """Lock the home. The system frees the lock however the process ends; the pid file is only for information."""
    pid_file = settings.system_dir / PID_FILE
    with ExitStack() as held:
        problem = f"Another node is already running on the home {settings.home}; its pid is in {pid_file}."
        _lock(held, pid_file.with_suffix(".lock"), f"{problem} Stop it, or give this one its own --home.")
        # Two nodes that rotated one log would lose each other's lines.
        problem = f"Another node is already running, and writes its log in {settings.logs_dir}."
        _lock(held, settings.logs_dir / ".lock", f"{problem} Stop it, or give this one its own ain_logs_dir.")
        try:
            pid_file.write_text(f"{os.getpid()}\n")
        except OSError as error:
            raise Unavailable(f"Cannot write to {settings.system_dir}: {error.strerror}.") from None
        held.callback(pid_file.unlink, missing_ok=True)
        yield


def _lock(held: ExitStack, file: Path, refusal: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        held.enter_context(FileLock(file, blocking=False))
    except Timeout:
        raise Unavailable(refusal) from None
    except OSError as error:
        raise Unavailable(f"Cannot write to {file.parent}: {error.strerror}.") from None


def _raise_open_file_limit(settings: Settings) -> None:
    wanted = 2 * settings.max_connections + 1024
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(OSError, ValueError):
            soft_limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard))
        if (allowed := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < wanted:
            log.warning("The system allows %d open files, but ain_max_connections may need %d", allowed, wanted)
