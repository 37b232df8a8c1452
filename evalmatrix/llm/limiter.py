"""How hard an endpoint is pressed: a concurrency limit that adapts, and the quotas that the experiment states."""

import asyncio
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from evalmatrix.llm.outage import Outage
from evalmatrix.spec.model import Model

START = 8
STREAK = 3  # so many callers failing in a row are no coincidence
_RAMP = 5  # slots added for each success, until the first sign of a limit
_SLOWDOWN = 4  # latency this many times the unloaded one means that calls are queueing
_NOISE = 2.0  # seconds; shorter calls never count as slow
_ROOM = 5.0  # seconds, which outlast the pause before a last try
_MINUTE = 60.5  # a little long, so that calls that are delayed on their way cannot crowd a window
_CATCH_UP = 0.02  # seconds of oversleeping that later calls may make up


def clock() -> float:
    """Seconds on the event loop's clock, which is the one that sleeps and deadlines follow."""
    return asyncio.get_running_loop().time()


@dataclass(frozen=True, slots=True)
class Ticket:
    """A slot that a call holds, with the limiter's state when the call started."""

    started: float
    finished_before: int
    in_flight: int  # itself included


@dataclass(eq=False)
class Streak:
    """The failures of an endpoint since its last answer."""

    since: float
    cases: set[object] = field(default_factory=set)  # the conversations or calls that failed
    witnesses: set[str] = field(default_factory=set)  # those of an agent's cases that speak for an outage
    outage: Outage | None = None
    is_rate_limit: bool = False  # what it taught about load holds, even if it lasted as long as an outage
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # an answer has ended it, or it is no coincidence


class Limiter:
    """The calls that an endpoint has at once.

    It starts narrow, widens while calls wait and succeed, and narrows on refusals, on streaks of server errors
    and on queueing.
    """

    def __init__(self, cap: int | None, timeout: float, changed: Callable[[], None], calm_rounds: int = 0) -> None:
        """After a refusal the limit rests for `calm_rounds` rounds of calls before it is probed again."""
        self.cap, self.timeout = cap or math.inf, timeout
        self._limit = float(START)
        self._changed, self._calm_rounds = changed, calm_rounds
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._under_way: deque[asyncio.Future[None]] = deque()  # after a refusal, the later turns of an agent
        self._in_flight = self._finished = 0
        self._rounds_since_refusal: float | None = None
        self._narrow_until = -math.inf
        self._pause: asyncio.TimerHandle | None = None
        self._unloaded_latency: dict[str, float] = {}
        self.streak: Streak | None = None
        self.probing = asyncio.Lock()  # held by the call that finds out whether a model is down
        self.held = False  # meanwhile no other call starts, and no conversation
        self.breaks_under_load = False  # whether an agent has been seen to give server errors when it is busy
        self.conversations = 0  # that an agent has open
        self.times_unreachable = 0
        self.is_shared = False  # whether it has ever had two open at once

    @property
    def limit(self) -> int:
        return int(min(self._limit, self.cap))

    @property
    def crowded(self) -> bool:
        """Whether another conversation would only wait."""
        return self.held or len(self._waiting) + len(self._under_way) >= self.limit

    @property
    def strained(self) -> bool:
        """Whether the endpoint has refused calls, or calls now wait for it."""
        return self._rounds_since_refusal is not None or bool(self._waiting or self.streak)

    @property
    def in_flight(self) -> int:
        return self._in_flight

    @property
    def has_answered(self) -> bool:
        return self._finished > 0

    def overlapped(self, ticket: Ticket) -> bool:
        """Call before `release`. Whether another call was in flight at some time during this one."""
        return max(ticket.in_flight, self._in_flight) > 1 or self._finished > ticket.finished_before

    async def acquire(self, *, under_way: bool = False) -> Ticket:
        if self._waiting or self._under_way or self._pause or self.held or self._in_flight >= self.limit:
            turn = asyncio.get_running_loop().create_future()
            (self._under_way if under_way and self._rounds_since_refusal is not None else self._waiting).append(turn)
            try:
                await turn
            except asyncio.CancelledError:
                if not turn.cancelled():  # the slot was granted at the same moment
                    self.release()
                raise
        else:
            self._in_flight += 1
        return Ticket(clock(), self._finished, self._in_flight)

    def release(self) -> None:
        self._in_flight -= 1
        self._admit()

    def succeeded(self, ticket: Ticket, kind: str) -> None:
        """Call before `release`. Calls of one `kind` take about as long as each other."""
        self._finished += 1
        if self.streak:
            self.answered()
        latency = max(clock() - ticket.started, 1e-6)
        usual = self._unloaded_latency.setdefault(kind, latency)
        if ticket.in_flight <= START:  # so few that its latency is the endpoint's own
            self._unloaded_latency[kind] += (latency - usual) / 4
        # Little's law: at this throughput, a limit of throughput x seconds makes each call take that long.
        throughput = (self._finished - ticket.finished_before) / latency
        safe, brisk = throughput * self.timeout / 2, max(usual * _SLOWDOWN, _NOISE)
        if latency > self.timeout / 2:
            self._limit = max(1, min(self._limit, safe))
        elif latency > brisk:
            self._limit = min(self._limit, max(START, throughput * brisk))
        elif self._in_flight + len(self._waiting) + len(self._under_way) > self.limit / 2:
            self._limit = max(self._limit, min(self._limit + self._step(), safe, self.cap))

    def refused(self, wait: float) -> None:
        """Call before `release`. The endpoint took the other calls in flight, so that is its limit."""
        others = self._in_flight - 1
        self._limit, self._rounds_since_refusal = max(1, min(self._limit, others)), 0
        if not others and wait:
            self.pause(wait)

    def failed(self, who: object) -> Streak:
        """Notes that a conversation, or a call with its retries, got no answer."""
        streak = self.streak = self.streak or Streak(clock())
        streak.cases.add(who)
        if len(streak.cases) >= STREAK:
            streak.settled.set()
        return streak

    def broke(self) -> bool:
        """Call after `failed` and before `release`. One server error says nothing of load, but a streak narrows."""
        if narrows := self.streak is not None and len(self.streak.cases) >= STREAK:
            self.refused(0)
        return narrows

    def make_room(self) -> None:
        """Call before `release`, for a call that keeps failing. If load is why, its last tries meet less of it."""
        if self._in_flight > 1:
            self.refused(0)
            self._narrow_until = clock() + _ROOM

    def outage(self, what: str, cause: str) -> Outage:
        """Takes the streak for an outage, if it is not one yet. Until an answer ends it, calls go one at a time."""
        assert self.streak is not None
        if self.streak.outage is None:
            self.streak.outage, self._limit = Outage(what, cause, self.streak.since, self.timeout), 1
            self.streak.settled.set()
        return self.streak.outage

    def answered(self) -> None:
        """Ends the streak."""
        streak, self.streak = self.streak, None
        if streak:
            streak.settled.set()
            if streak.outage:
                streak.outage.end()
                self.resume()
                if not streak.is_rate_limit:
                    self.start_over()

    def start_over(self) -> None:
        """Forgets what failures had taught, since load was not their cause."""
        self._limit, self._rounds_since_refusal, self.breaks_under_load = max(self._limit, START), None, False
        self._admit()

    def pause(self, seconds: float) -> None:
        """No call starts for at least this long, unless `resume` is called."""
        if self._pause:
            seconds = max(seconds, self._pause.when() - clock())
            self._pause.cancel()
        self._pause = asyncio.get_running_loop().call_later(seconds, self.resume)

    def hold(self) -> None:
        self.held = True

    def let_go(self) -> None:
        self.held = False
        self._admit()

    def resume(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._pause = None
        self._admit()

    def timed_out(self) -> None:
        self._limit = max(1, min(self._limit, self._in_flight) * 0.75)

    def _step(self) -> float:
        if self._rounds_since_refusal is None:
            return _RAMP
        if clock() < self._narrow_until:
            return 0
        self._rounds_since_refusal += 1 / self._limit
        rounds = self._rounds_since_refusal - self._calm_rounds
        return 0 if rounds < 0 else min(1.0, 2 ** min(rounds, 20) / self._limit)

    def _admit(self) -> None:
        while (self._waiting or self._under_way) and not (self._pause or self.held) and self._in_flight < self.limit:
            # A refusal costs an agent's whole conversation. So those under way go first, except to probe after one.
            queue = (self._waiting or self._under_way) if self.streak else (self._under_way or self._waiting)
            if not (turn := queue.popleft()).cancelled():
                self._in_flight += 1
                turn.set_result(None)
        self._changed()


class Limiters:
    """Every limiter of a run, so that conversations are started only when there is room for them."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self._by_name: dict[str, Limiter] = {}

    def get(self, name: str, cap: int | None, timeout: float, calm_rounds: int = 0) -> Limiter:
        """Users of one name share a limiter, with the strictest of their settings."""
        if (limiter := self._by_name.get(name)) is None:
            limiter = self._by_name[name] = Limiter(cap, timeout, self.changed.set, calm_rounds)
        limiter.cap, limiter.timeout = min(limiter.cap, cap or math.inf), min(limiter.timeout, timeout)
        return limiter

    @property
    def crowded(self) -> bool:
        return any(limiter.crowded for limiter in self._by_name.values())

    @property
    def strained(self) -> bool:
        return any(limiter.strained for limiter in self._by_name.values())


class Quota:
    """An endpoint's stated limits. Calls are spread evenly, since providers enforce a minute's quota by the second."""

    def __init__(self, requests_per_minute: float, tokens_per_minute: float, at_once: float) -> None:
        """Infinity stands for no limit."""
        self._requests, self._tokens = requests_per_minute, tokens_per_minute
        self._slots = asyncio.Semaphore(max(int(at_once), 1)) if math.isfinite(at_once) else None
        self._queue = asyncio.Lock()
        self._next_request = self._next_tokens = -math.inf
        self._largest = 0.0
        self._corrected = asyncio.Event()
        self.waiting = 0

    async def take(self, tokens: float) -> None:
        """Waits for the turn of a call of about this size. Follow it with `give_back`."""
        self.waiting += 1
        try:
            async with self._queue:
                while (wait := max(self._next_request, self._next_tokens) - clock()) > 0:
                    await self._sleep(wait)
                if self._slots:
                    await self._slots.acquire()
                self._largest, earliest = max(self._largest, tokens), clock() - _CATCH_UP
                self._next_request = max(self._next_request, earliest) + _MINUTE / self._requests
                self._next_tokens = max(self._next_tokens, earliest) + self._seconds_for(tokens)
        finally:
            self.waiting -= 1

    def give_back(self, expected: float, used: float) -> None:
        """Ends a call, and corrects the pace by the tokens that it really used."""
        self._next_tokens += self._seconds_for(used - expected)
        self._corrected.set()
        if self._slots:
            self._slots.release()

    def _seconds_for(self, tokens: float) -> float:
        # A window holds a minute's pace and then one call more.
        return _MINUTE * tokens / max(self._tokens - self._largest, self._tokens / 2)

    async def _sleep(self, seconds: float) -> None:
        self._corrected.clear()
        alarm = asyncio.get_running_loop().call_later(seconds, self._corrected.set)
        try:
            await self._corrected.wait()
        finally:
            alarm.cancel()


def quotas_of(
    models: Iterable[tuple[str, Model]], slots: Iterable[tuple[str, int | None]] = (), shards: int = 1
) -> dict[str, Quota]:
    """Each endpoint's quota: the strictest limits stated for it, divided among the shards.

    `slots` are caps on calls at once, for runs whose calls come from more than one process.
    """
    stated: defaultdict[str, list[tuple[float | None, ...]]] = defaultdict(list)
    for endpoint, model in models:
        stated[endpoint].append((model.requests_per_minute, model.tokens_per_minute, None))
    for endpoint, cap in slots:
        stated[endpoint].append((None, None, cap))
    quotas = {}
    for endpoint, rows in stated.items():
        limits = [min(value or math.inf for value in column) / shards for column in zip(*rows, strict=True)]
        if any(map(math.isfinite, limits)):
            quotas[endpoint] = Quota(*limits)
    return quotas
