"""Waiting for something that another thread, task or process will bring about."""

import asyncio
import time

_POLL_S = 0.005


def eventually(condition, timeout_s=60):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {timeout_s} s"
        time.sleep(4 * _POLL_S)
    return result


async def until(condition, timeout_s=120):
    """As `eventually`, but the event loop goes on meanwhile."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"still not so after {timeout_s} s"
        await asyncio.sleep(_POLL_S)
