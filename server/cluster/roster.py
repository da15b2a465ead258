"""How the gateway and its replicas hear of each other."""

from typing import NamedTuple

BEAT_SECONDS = 0.5


class Report(NamedTuple):
    id: str  # new each time that Ray starts a replica
    pid: int
    url: str = ""  # once it serves
    pool_tokens: int = 0
    restarts: int = 0  # of its scheduler
    trouble: str | None = None  # With no URL, why it could not start.


class Roster:
    """An actor that the gateway owns. Ray ends it however the gateway dies, and so the replicas know."""

    def __init__(self) -> None:
        self._reports: dict[str, Report] = {}

    def tell(self, report: Report) -> None:
        self._reports[report.id] = report

    def take(self) -> list[Report]:
        """The last report of each replica that has made one since the last call."""
        reports, self._reports = self._reports, {}
        return list(reports.values())
