"""Who gets in: the limits on one request, and the bounds on all that wait."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from ainode.config import MIB, Settings
from ainode.errors import InvalidInput, LimitExceeded, Overloaded
from ainode.forecasts import ForecastRequest
from ainode.options import integer, parsed

_horizon = integer(1)
_SERIES_OVERHEAD_BYTES = 1000
_CLIENT_SHARE = 3
"""A client may hold this many times what is still free: three quarters of the queue at most, and less in company."""


@dataclass(frozen=True, slots=True)
class Ticket:
    model: str
    client: str
    num_bytes: int


def check_limits(request: ForecastRequest, settings: Settings) -> int:
    """Returns the bytes that the request and its answer take."""

    def at_most(count: int, what: str, setting: str, field: str) -> None:
        if count > (limit := getattr(settings, setting)):
            raise LimitExceeded(f"{what} is {count}, and the limit is {limit} (ain_{setting}).", field)

    horizon: int = parsed("horizon", _horizon, request.horizon)
    at_most(horizon, "The horizon", "max_horizon", "horizon")
    at_most(len(request.series), "The number of series", "max_series", "series")
    if not request.series:
        raise InvalidInput("There is no series to forecast.", "series")
    num_points = num_targets = 0
    for series in request.series:
        targets = series.values.size // series.length
        at_most(targets + len(series.past_covariates), "A series' targets and covariates", "max_variates", "series")
        num_points += series.num_points
        num_targets += targets
    num_outputs = num_targets * horizon * (1 + len(request.quantiles))
    at_most(num_points, "The number of input points", "max_points", "series")
    at_most(num_outputs, "Targets times horizon times (1 + quantiles)", "max_output_points", "horizon")
    num_bytes = 8 * (num_points + num_outputs) + _SERIES_OVERHEAD_BYTES * len(request.series)
    at_most(-(-num_bytes // MIB), "The size of the request and its answer in MiB", "max_queued_mib", "series")
    return num_bytes


class Admission:
    def __init__(self, settings: Settings) -> None:
        self._max_requests, self._max_bytes = settings.max_queued_requests, settings.max_queued_mib * MIB
        self.num_requests = self.num_bytes = 0
        self._requests: Counter[str] = Counter()
        self._bytes: Counter[str] = Counter()
        self._by_model: dict[str, Counter[str]] = {}

    def admit(self, ticket: Ticket, timeout_s: float, series_s: float) -> None:
        """`series_s` is how long the model has lately taken for each series."""
        client = ticket.client
        free_requests, free_bytes = self._max_requests - self.num_requests, self._max_bytes - self.num_bytes
        if self._requests[client] >= _CLIENT_SHARE * free_requests:
            raise Overloaded(f"The node is busy: {self.num_requests} requests are waiting. Try again shortly.")
        if ticket.num_bytes > free_bytes or self._bytes[client] > _CLIENT_SHARE * free_bytes:
            raise Overloaded(f"The node is busy: {self.num_bytes // MIB} MiB are waiting. Try again shortly.")
        # Work that would expire in the queue is refused now, so that the device's time goes to answers that arrive.
        # Clients take turns, so each other client puts no more ahead of this request than its own does.
        waiting = self._by_model.setdefault(ticket.model, Counter())
        wait_s = series_s * sum(min(count, waiting[client] + 1) for count in waiting.values())
        if waiting.total() > 2 and wait_s > 0.6 * timeout_s:
            raise Overloaded(f"The node is busy: the wait of about {wait_s:.1f} s is too long for this deadline.")
        self._count(ticket, 1)

    def release(self, ticket: Ticket) -> None:
        self._count(ticket, -1)

    def _count(self, ticket: Ticket, sign: int) -> None:
        self.num_requests += sign
        self.num_bytes += sign * ticket.num_bytes
        for counter, amount in (self._requests, 1), (self._bytes, ticket.num_bytes), (self._by_model[ticket.model], 1):
            counter[ticket.client] += sign * amount
            if not counter[ticket.client]:
                del counter[ticket.client]
