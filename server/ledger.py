"""What the front end keeps of each open request, so that any scheduler can go on with it."""

import asyncio
from array import array
from collections.abc import Sequence

from msgspec.structs import replace

from radixserve.errors import RequestFailed
from radixserve.scheduler.messages import Abort, Command, Generate, Output, Reply

MAX_UNREAD = 4096  # steps' outputs that wait for a reader, past which its requests pause
SUSPECT = 2  # crashes that a request has sat through, after which it is tried alone
PROOF_TOKENS = 8  # Once it has made so many, it did not cause the crashes before.


class Inbox:
    """Replies that wait for one reader. It takes all at once, so that one that falls behind catches up."""

    def __init__(self) -> None:
        self._replies: list[Reply] = []
        self._error: Exception | None = None
        self._filled = asyncio.Event()
        self._awaited = False

    @property
    def neglected(self) -> bool:
        return len(self._replies) > MAX_UNREAD and not self._awaited

    def put(self, reply: Reply) -> None:
        if not self._error:
            self._replies.append(reply)
            self._filled.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._filled.set()

    async def take(self) -> list[Reply]:
        self._awaited = True
        await self._filled.wait()
        self._awaited = False
        if not self._error:
            self._filled.clear()
        elif not self._replies:
            raise type(self._error)(*self._error.args)
        replies, self._replies = self._replies, []
        return replies


class Ticket:
    def __init__(self, request: Generate, inbox: Inbox) -> None:
        self.request, self.inbox = request, inbox
        self.output = array("i")
        self.cached_tokens: int | None = None  # as first reported
        self.sent_at: int | None = None  # the length of its output when the scheduler got it, while it has it
        self.strikes = 0
        self.pausing = self.cut = False  # why it has been aborted


class Ledger:
    """A request is either with the scheduler or held here. `outgoing` says what to send for that.

    It is held while there is no scheduler, while its reader is far behind, and while another is on trial.
    """

    def __init__(self) -> None:
        self.tickets: dict[int, Ticket] = {}
        self.weight = 0
        self._held: dict[int, Ticket] = {}  # those that can be sent
        self._paused: dict[Inbox, list[Ticket]] = {}
        self._suspects: dict[int, Ticket] = {}
        self._on_trial: Ticket | None = None
        self._aborts: list[Abort] = []

    @property
    def has_news(self) -> bool:
        return bool(self._aborts or self._held)

    def open(self, requests: Sequence[Generate], inbox: Inbox) -> None:
        for request in requests:
            self.tickets[request.id] = self._held[request.id] = Ticket(request, inbox)
            self.weight += request.weight

    def close(self, request_id: int) -> None:
        """Forget a request, and stop its work. Nothing happens if it has ended."""
        if not (ticket := self.tickets.pop(request_id, None)):
            return
        self.weight -= ticket.request.weight
        self._held.pop(request_id, None)
        self._acquit(ticket)
        if ticket.sent_at is not None:
            self._aborts.append(Abort(request_id))

    def cut_short(self, request_id: int) -> None:
        if not (ticket := self.tickets.get(request_id)):
            return
        ticket.cut = True
        if ticket.sent_at is None:
            self.record(Output(request_id, finish="abort"))
        else:
            self._aborts.append(Abort(request_id, report=True))

    def record(self, output: Output) -> None:
        """Hand an output to its reader."""
        if not (ticket := self.tickets.get(output.id)):
            return
        ticket.output.extend(output.tokens)
        if ticket.cached_tokens is None:
            ticket.cached_tokens = output.cached_tokens
        output.cached_tokens = ticket.cached_tokens
        if ticket.strikes and len(ticket.output) >= (ticket.sent_at or 0) + PROOF_TOKENS:
            self._acquit(ticket)
        if output.finish == "abort" and not ticket.cut:
            output.finish, ticket.sent_at, ticket.pausing = None, None, False
            self._acquit(ticket)
            self._paused.setdefault(ticket.inbox, []).append(ticket)
        elif output.finish:
            ticket.sent_at = None
            self.close(output.id)
        elif ticket.inbox.neglected and not ticket.pausing:
            ticket.pausing = True
            self._aborts.append(Abort(output.id, report=True))
        ticket.inbox.put(output)

    def unpause(self, inbox: Inbox) -> None:
        for ticket in self._paused.pop(inbox, ()):
            if ticket.request.id in self.tickets:
                self._held[ticket.request.id] = ticket

    def outgoing(self, pool_slots: int) -> list[Command]:
        """For a scheduler with so many slots. One that took over may have found less memory."""
        commands: list[Command] = []
        while due := self._due():
            for ticket in due:
                del self._held[ticket.request.id]
                if request := self._resumed(ticket, pool_slots - len(ticket.request.prompt)):
                    ticket.sent_at = len(ticket.output)
                    commands.append(request)
        commands, self._aborts = [*self._aborts, *commands], []
        return commands

    def crashed(self) -> int:
        """Take back all that the scheduler had. Returns how many crashes a request is now blamed for."""
        blamed = 0
        if culprit := self._on_trial:
            blamed = culprit.strikes + 1
            self._fail(culprit, f"The scheduler failed {blamed} times with this request, and at last on it.")
        for number, ticket in list(self.tickets.items()):
            if ticket.sent_at is not None:
                ticket.sent_at, ticket.pausing, self._held[number] = None, False, ticket
                ticket.strikes += 1
            if blamed:
                self._acquit(ticket)
            elif ticket.strikes >= SUSPECT:
                self._suspects[number] = ticket
            if ticket.cut:
                self.cut_short(number)
        self._held, self._aborts = dict(sorted(self._held.items())), []
        return blamed

    def _due(self) -> list[Ticket]:
        if not self._suspects:
            return list(self._held.values())
        if self._on_trial:
            return []
        self._on_trial = next(iter(self._suspects.values()))
        return [self._on_trial]

    def _resumed(self, ticket: Ticket, room: int) -> Generate | None:
        request = ticket.request
        if request.max_tokens > room:
            if room <= len(ticket.output):
                self._fail(ticket, "The scheduler was restarted with too little memory for this request.")
                return None
            request = replace(request, max_tokens=room)
        if ticket.output or ticket.strikes:  # It streams, so that we see it get on.
            return replace(request, output=ticket.output.tolist(), stream=True)
        return request

    def _acquit(self, ticket: Ticket) -> None:
        ticket.strikes = 0
        self._suspects.pop(ticket.request.id, None)
        if ticket is self._on_trial:
            self._on_trial = None

    def _fail(self, ticket: Ticket, reason: str) -> None:
        ticket.inbox.fail(RequestFailed(reason))
        self.close(ticket.request.id)
