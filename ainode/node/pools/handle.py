"""One pool process as the node sees it: what it has been sent, what it is doing, and whether it still answers."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from ainode.engine import messages as m
from ainode.node.pools.link import Link

log = logging.getLogger(__name__)


class PoolHandle:
    def __init__(self, name: str, receive: Callable[[m.FromPool], None]) -> None:
        self.link: Link | None = None
        self.ready: m.Ready | None = None
        self.step: m.StepStarted | None = None
        self.num_unanswered = 0
        """Cancellations that the pool has yet to confirm."""
        self.silent_s = 0.0
        """For how long it has owed an answer."""
        self.was_sent_work = asyncio.Event()
        self.discarded = False
        self._name, self._receive = name, receive
        self._outbox: list[m.ToPool] = []
        self._cancelled: list[int] = []
        self._fatal_error = ""

    async def run(self, connect: Callable[[], Link]) -> str:
        """Returns how it ended."""
        try:
            self.link = connect()
            ending = await self.link.run(self._on_message)
        except Exception as error:
            ending = f"{type(error).__name__}: {error}"
        return self._fatal_error or ending

    def post(self, message: m.ToPool) -> None:
        """Messages leave in order, with the next `flush`."""
        self._seal_cancellations()
        self.num_unanswered += isinstance(message, m.Cancel)
        self._outbox.append(message)

    def cancel(self, job_id: int) -> bool:
        """Consecutive cancellations travel as one message. Returns whether this is the first of them."""
        self._cancelled.append(job_id)
        self.num_unanswered += len(self._cancelled) == 1
        return len(self._cancelled) == 1

    def flush(self) -> None:
        self._seal_cancellations()
        if self._outbox and self.link:
            messages, self._outbox = self._outbox, []
            self.link.send(messages)
            self.was_sent_work.set()

    def _seal_cancellations(self) -> None:
        if self._cancelled:
            self._outbox.append(m.Cancel(tuple(self._cancelled)))
            self._cancelled.clear()

    def _on_message(self, message: m.FromPool) -> None:
        if self.discarded:
            return
        if isinstance(message, m.Log):
            log.log(message.level, "%s: %s", self._name, message.text)
            if message.level >= logging.CRITICAL:
                self._fatal_error = message.text
            return
        self.silent_s = 0.0
        match message:
            case m.StepDone():
                self.step = None
            case m.StepStarted():
                self.step = message if message.parts else None
                return
            case m.Dropped():
                self.num_unanswered -= 1
            case m.Ready():
                self.ready = message
        self._receive(message)
