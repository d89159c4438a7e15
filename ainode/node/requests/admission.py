"""Who gets in: the limits on one request, and the bounds on all that wait."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ainode.blocks import Block
from ainode.config import MIB, Settings
from ainode.errors import InvalidInput, LimitExceeded, Overloaded
from ainode.forecasts import ForecastRequest
from ainode.options import integer, parsed
from ainode.series import Series

_horizon = integer(1)
_SERIES_OVERHEAD_BYTES = 1000
_CLIENT_SHARE = 3
"""A client may hold this many times what is still free: three quarters of the queue at most, and less in company."""
_DEADLINE_SHARE = 0.6
"""A request is refused if its expected wait is more than this share of its deadline. The estimate can be too low."""


@dataclass(slots=True)
class Ticket:
    model: str
    client: str
    num_series: int
    num_bytes: int


@dataclass(slots=True)
class Tally:
    num_requests: int = 0
    num_series: int = 0
    num_bytes: int = 0


_NOTHING = Tally()


def check_limits(request: ForecastRequest, settings: Settings, bulk: bool = False) -> int:
    """Returns the bytes that the request and its answer take.

    A `bulk` request may be of any size. Its answer is passed on as it is made, so only its values are counted, and
    those only if they came from a client: the program that embeds the node has them in memory anyway.
    """
    series, horizon = request.series, parsed("horizon", _horizon, request.horizon)
    if horizon > settings.max_horizon:
        raise over_limit(settings, "max_horizon", horizon, "The horizon", "horizon")
    if len(series) > settings.max_series and not bulk:
        raise over_limit(settings, "max_series", len(series), "The number of series", "series")
    if not series:
        raise InvalidInput("There is no series to forecast.", "series")
    num_points, num_targets, most_variates = _sizes(series)
    if most_variates > settings.max_variates:
        raise over_limit(settings, "max_variates", most_variates, "A series' targets and covariates", "series")
    num_bytes: int
    if bulk:
        # The windows of a backtest overlap, so they hold fewer values than they have points.
        held = len(series.history.values) if isinstance(series, Block) else num_points
        num_bytes = 8 * min(held, num_points) if request.client else 0
    else:
        num_outputs = num_targets * horizon * (1 + len(request.quantiles))
        if num_points > settings.max_points:
            raise over_limit(settings, "max_points", num_points, "The number of input points", "series")
        if num_outputs > settings.max_output_points:
            what = "Targets times horizon times (1 + quantiles)"
            raise over_limit(settings, "max_output_points", num_outputs, what, "horizon")
        num_bytes = 8 * (num_points + num_outputs) + _SERIES_OVERHEAD_BYTES * len(series)
    if num_bytes > settings.max_queued_mib * MIB:
        what = "The size of the request and its answer in MiB"
        raise over_limit(settings, "max_queued_mib", -(-num_bytes // MIB), what, "series")
    return num_bytes


def check_result_limits(num_points: int, settings: Settings) -> int:
    """For the result of an analysis. Returns its bytes."""
    if num_points > (limit := settings.max_output_points):
        problem = f"The answer would hold {num_points} numbers, and ain_max_output_points is {limit}."
        raise LimitExceeded(f"{problem} Ask for fewer series or windows.", "series")
    at_most(settings, "max_queued_mib", -(-8 * num_points // MIB), "The size of the answer in MiB", "series")
    return 8 * num_points


def at_most(settings: Settings, setting: str, count: int, what: str, field: str) -> None:
    if count > getattr(settings, setting):
        raise over_limit(settings, setting, count, what, field)


def over_limit(settings: Settings, setting: str, count: int, what: str, field: str) -> LimitExceeded:
    return LimitExceeded(f"{what} is {count}, and the limit is {getattr(settings, setting)} (ain_{setting}).", field)


def _sizes(series: Sequence[Series]) -> tuple[int, int, int]:
    """The points and the targets of all series, and the most targets and covariates that one of them has."""
    if type(series) is Block:
        return series.num_points, series.num_target_lines, int(series.num_variates.max())
    num_points = num_targets = most_variates = 0
    for one in series:
        targets = len(one.values) if one.values.ndim == 2 else 1
        num_points, num_targets = num_points + one.num_points, num_targets + targets
        most_variates = max(most_variates, targets + len(one.past_covariates))
    return num_points, num_targets, most_variates


class Admission:
    def __init__(self, settings: Settings, series_s: Callable[[str], float]) -> None:
        """`series_s` says how long a model has lately taken for each series."""
        self._series_s = series_s
        self._max_requests, self._max_bytes = settings.max_queued_requests, settings.max_queued_mib * MIB
        self.num_requests = self.num_bytes = 0
        self._by_client: dict[str, Tally] = {}
        self._by_model: defaultdict[str, dict[str, Tally]] = defaultdict(dict)

    def admit(self, ticket: Ticket, timeout_s: float) -> None:
        own = self._by_client.get(ticket.client, _NOTHING)
        if own.num_requests >= _CLIENT_SHARE * (self._max_requests - self.num_requests):
            raise Overloaded(f"The node is busy: {self.num_requests} requests are waiting. Try again shortly.")
        self._check_bytes(own, ticket.num_bytes)
        # Work that would expire in the queue is refused now, so that the device's time goes to answers that arrive.
        wait_s = self._series_s(ticket.model) * self._series_ahead(ticket) if self.num_requests > 2 else 0
        if wait_s > _DEADLINE_SHARE * timeout_s:
            raise Overloaded(f"The node is busy: the wait of about {wait_s:.1f} s is too long for this deadline.")
        self._count(ticket, 1)

    def release(self, ticket: Ticket) -> None:
        self._count(ticket, -1)

    @contextmanager
    def reserve(self, client: str, num_bytes: int) -> Iterator[None]:
        """Count memory that a client's work holds outside any one request."""
        self._check_bytes(self._by_client.get(client, _NOTHING), num_bytes)
        self.count_bytes(client, num_bytes)
        try:
            yield
        finally:
            self.count_bytes(client, -num_bytes)

    def count_bytes(self, client: str, num_bytes: int) -> None:
        """Count memory that is in use already, and so cannot be refused. A negative number gives it back."""
        self.num_bytes += num_bytes
        if num_bytes:
            _add(self._by_client, client, 0, 0, num_bytes)

    def detach_bytes(self, ticket: Ticket) -> Ticket:
        """The ticket without its bytes, which go on counting until they are given back with `count_bytes`."""
        emptied = replace(ticket, num_bytes=0)
        self._count(ticket, -1)
        self._count(emptied, 1)
        self.count_bytes(ticket.client, ticket.num_bytes)
        return emptied

    def _check_bytes(self, own: Tally, num_bytes: int) -> None:
        bytes_left = self._max_bytes - self.num_bytes - num_bytes
        if bytes_left < 0 or (own.num_bytes and own.num_bytes + num_bytes > _CLIENT_SHARE * bytes_left):
            problem = f"{self.num_bytes // MIB} MiB are waiting (ain_max_queued_mib)"
            raise Overloaded(f"The node is busy: {problem}. Try again shortly.")

    def _series_ahead(self, ticket: Ticket) -> int:
        """About how many series of others will run before this request is done.

        Calls and clients take turns. So no other call runs more series meanwhile than this one has, and no other
        client runs more than this one's client does.
        """
        ahead = {
            client: min(tally.num_series, tally.num_requests * ticket.num_series)
            for client, tally in self._by_model.get(ticket.model, {}).items()
        }
        own_turns = ahead.get(ticket.client, 0) + ticket.num_series
        return sum(min(count, own_turns) for count in ahead.values())

    def _count(self, ticket: Ticket, sign: int) -> None:
        num_series, num_bytes = sign * ticket.num_series, sign * ticket.num_bytes
        self.num_requests += sign
        self.num_bytes += num_bytes
        _add(self._by_client, ticket.client, sign, num_series, num_bytes)
        _add(self._by_model[ticket.model], ticket.client, sign, num_series, num_bytes)


def _add(tallies: dict[str, Tally], client: str, num_requests: int, num_series: int, num_bytes: int) -> None:
    if client not in tallies:
        tallies[client] = Tally(num_requests, num_series, num_bytes)
        return
    tally = tallies[client]
    tally.num_requests += num_requests
    tally.num_series += num_series
    tally.num_bytes += num_bytes
    if not tally.num_requests and not tally.num_bytes:
        del tallies[client]
