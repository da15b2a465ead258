"""The gateway's view of the replicas: which there are, and which can take a request."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic

import aiohttp

from radixserve.server.cluster.roster import BEAT_SECONDS, Report
from radixserve.server.cluster.router import Prompt, Router
from radixserve.server.link import SchedulerGone

log = logging.getLogger(__name__)

# Without a report: until a replica is passed over, and until its open requests are given up.
SILENT_SECONDS, LOST_SECONDS = 5, 30
CONNECT_SECONDS = 5
NONE_UP = "No replica is serving. Ray is restarting them, so try again shortly."


class ReplicaLost(SchedulerGone):
    def __init__(self, message: str, reached: bool) -> None:
        super().__init__(message)
        self.reached = reached  # whether it may have seen the request


@dataclass(eq=False)
class Member:
    number: int
    report: Report
    heard: float
    reachable: bool = True  # False from a failed call to its next report
    calls: dict[asyncio.Timeout, float] = field(default_factory=dict)  # with the silence that each bears

    @property
    def trouble(self) -> str | None:
        silent = monotonic() - self.heard > SILENT_SECONDS
        return "It does not respond." if silent or not self.reachable else self.report.trouble

    def cut(self, silence: float = math.inf) -> None:
        for call in [call for call, patience in self.calls.items() if silence > patience]:
            del self.calls[call]
            call.reschedule(0)


class Fleet:
    """A replica that Ray starts anew takes the number of one that has gone."""

    def __init__(self, reports: list[Report], key: str) -> None:
        self.members = [Member(number, report, monotonic()) for number, report in enumerate(reports)]
        self.router = Router(len(reports), sum(report.pool_tokens for report in reports) // len(reports))
        self._key, self._closed = key, ""
        self._session: aiohttp.ClientSession | None = None

    def choose(self, prompt: Prompt) -> Member:
        if self._closed or (number := self.router.choose(prompt)) is None:
            raise SchedulerGone(self._closed or NONE_UP)
        return self.members[number]

    def instead_of(self, member: Member, prompt: Prompt) -> Member | None:
        self.router.up[member.number] = False
        number = self.router.choose(prompt)
        self._mark()
        return None if number is None else self.members[number]

    @contextlib.asynccontextmanager
    async def call(
        self, member: Member, method: str, target: str, body: bytes, patience: float = LOST_SECONDS
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving early closes the connection, and so the replica stops its work."""
        if not self._session:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0),
                headers={"authorization": f"Bearer {self._key}", "content-type": "application/json"},
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            )
        url = member.report.url + target
        try:
            async with asyncio.timeout(None) as deadline:
                member.calls[deadline] = patience
                try:
                    async with self._session.request(method, url, data=body, allow_redirects=False) as reply:
                        yield reply
                finally:
                    member.calls.pop(deadline, None)
        except (aiohttp.ClientError, TimeoutError) as error:
            member.reachable = False
            self._mark()
            message = self._closed or f"Replica {member.number} was lost. Send the request again."
            unsent = isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
            raise ReplicaLost(message, not unsent) from error

    async def watch(self, reports: Callable[[], Awaitable[list[Report] | None]]) -> None:
        try:
            while True:
                if (news := await reports()) is not None:
                    self.hear(news)
                await asyncio.sleep(BEAT_SECONDS / 2)
        except SchedulerGone as error:
            self.close(str(error))
            raise
        finally:
            if self._session:
                await self._session.close()

    def hear(self, reports: list[Report]) -> None:
        known = {member.report.id: member for member in self.members}
        for report in sorted(reports, key=lambda report: report.id not in known):
            if member := known.get(report.id):
                if report.restarts != member.report.restarts:
                    self.router.forget(member.number)
                member.report, member.heard, member.reachable = report, monotonic(), True
            elif report.url:
                self._seat(report)
        for member in self.members:
            member.cut(silence := monotonic() - member.heard)
            member.reachable &= silence <= LOST_SECONDS
        self._mark()

    def close(self, reason: str) -> None:
        """Fail the open requests, and any that follow."""
        self._closed = self._closed or reason
        for member in self.members:
            member.cut()

    def _seat(self, report: Report) -> None:
        """If none has been missed yet, it will report again."""
        old = min(self.members, key=lambda member: (member.reachable, member.heard))
        if not old.reachable or monotonic() - old.heard > SILENT_SECONDS:
            old.cut()
            self.members[old.number] = Member(old.number, report, monotonic())
            self.router.forget(old.number)
            log.info("Replica %d has been replaced.", old.number)

    def _mark(self) -> None:
        """With none healthy, a request can still wait at one whose scheduler is restarting."""
        healthy = [not member.trouble for member in self.members]
        self.router.up[:] = healthy if any(healthy) else [member.reachable for member in self.members]
