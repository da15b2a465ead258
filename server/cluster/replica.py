"""One replica: a whole server inside a Ray actor.

Ray carries only the three calls below. Requests come from the gateway over HTTP, with an API key that
only the gateway and its replicas know.
"""

import asyncio
import contextlib
import gc
import os

import uvicorn

from radixserve.errors import LoadError
from radixserve.scheduler.process import configure_logging
from radixserve.server.cluster import resources
from radixserve.server.cluster.heartbeat import Heartbeat
from radixserve.server.cluster.ray_runtime import nodes, ray
from radixserve.server.link import SchedulerGone, SchedulerLink
from radixserve.server.listening import BACKLOG, configure, new_socket, url_of
from radixserve.server.options import ServerOptions
from radixserve.server.startup import open_service


class Replica:
    """The actor. Its methods are async, so that `heartbeat` answers while `run` is running."""

    def __init__(self) -> None:
        configure_logging()
        self._status = Heartbeat(ray.get_runtime_context().get_actor_id(), os.getpid())
        self._link: SchedulerLink | None = None
        self._cleanup = contextlib.ExitStack()
        self._tasks: list[asyncio.Task[None]] = []

    async def run(self, model: str, options: ServerOptions, delay_seconds: float) -> str:
        """Load the model and serve it. Returns only when the replica has failed, with the reason.

        A crash of the scheduler is no failure, as long as --max-restarts allows another restart.
        """
        await asyncio.sleep(delay_seconds)
        try:
            await self._start(model, options)
            await asyncio.gather(*self._tasks)
        except (LoadError, SchedulerGone) as error:
            return str(error)
        return "The replica's HTTP server has stopped."

    async def heartbeat(self) -> Heartbeat:
        if link := self._link:
            return self._status._replace(restarts=link.restarts, trouble=link.trouble)
        return self._status

    async def stop(self) -> None:
        """End the scheduler process in good order, so that it finishes writing to its tiers."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._cleanup.close()

    async def _start(self, model: str, options: ServerOptions) -> None:
        cluster = nodes()
        memory = cluster[ray.get_runtime_context().get_node_id()]["memory"]
        options = resources.share_of_node(options, list(cluster.values()), memory)
        service = await asyncio.to_thread(self._cleanup.enter_context, open_service(model, options))
        # This imports transformers, which takes seconds. The scheduler process must be started first.
        from radixserve.server.api.app import create_app

        server = uvicorn.Server(configure(create_app(service)))
        host = ray.util.get_node_ip_address()
        listener = self._cleanup.enter_context(new_socket(host))
        listener.bind((host, 0))
        listener.listen(BACKLOG)
        gc.freeze()
        self._tasks += map(asyncio.create_task, [service.link.deliver(), server.serve([listener])])
        self._link = service.link
        self._status = self._status._replace(url=url_of(listener), pool_tokens=service.ready.pool_slots)
