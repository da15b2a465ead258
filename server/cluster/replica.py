"""One whole server, as a Ray Serve replica. The gateway calls it over HTTP, with a key of their own."""

import asyncio
import contextlib
import gc
import os
from typing import TYPE_CHECKING, Any

import uvicorn

from radixserve.errors import LoadError
from radixserve.scheduler.process import configure_logging
from radixserve.server.cluster import rays, shares
from radixserve.server.cluster.rays import ray, serve
from radixserve.server.cluster.roster import BEAT_SECONDS, Report
from radixserve.server.listening import BACKLOG, configure, new_socket
from radixserve.server.options import ServerOptions
from radixserve.server.startup import open_service

if TYPE_CHECKING:
    from radixserve.server.link import SchedulerLink


class Replica:
    async def __init__(self, model: str, options: ServerOptions, roster: Any) -> None:  # type: ignore[misc]
        configure_logging()
        rays.confine_replica()
        context = serve.get_replica_context()
        self._roster, self._report = roster, Report(context.replica_tag, os.getpid())
        self._link: SchedulerLink | None = None
        self._resources = contextlib.ExitStack()
        self._tasks = [asyncio.create_task(self._beat(context.app_name))]
        try:
            await self._start(model, options)
        except LoadError as error:
            self._report = self._report._replace(trouble=str(error))
            await roster.tell.remote(self._report)
            raise

    async def check_health(self) -> None:
        """Serve replaces a replica that raises here. A scheduler that restarts is no reason."""
        for task in self._tasks:
            if task.done():
                raise RuntimeError(f"The replica has stopped: {task.exception()}")

    async def __del__(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._resources.close()

    async def _start(self, model: str, options: ServerOptions) -> None:
        nodes = rays.nodes()
        memory = nodes[ray.get_runtime_context().get_node_id()]["memory"]
        options = shares.shared(options, list(nodes.values()), memory)
        service = await asyncio.to_thread(self._resources.enter_context, open_service(model, options))
        # These import transformers, which must wait until the scheduler process has started.
        from radixserve.server.api.access import guarded
        from radixserve.server.api.app import create_app

        server = uvicorn.Server(configure(guarded(create_app(service), options)))
        listener = self._resources.enter_context(new_socket(host := ray.util.get_node_ip_address()))
        listener.bind((host, 0))
        listener.listen(BACKLOG)
        gc.freeze()
        self._tasks += map(asyncio.create_task, [service.link.deliver(), server.serve([listener])])
        url = f"http://{rays.node_host()}:{listener.getsockname()[1]}"
        self._link = service.link
        self._report = self._report._replace(url=url, pool_tokens=service.ready.pool_slots)

    async def _beat(self, application: str) -> None:
        while True:
            if link := self._link:
                self._report = self._report._replace(restarts=link.restarts, trouble=link.trouble)
            try:
                await self._roster.tell.remote(self._report)
            except ray.exceptions.ActorUnavailableError:
                pass  # Ray is restarting it.
            except ray.exceptions.ActorDiedError:
                await asyncio.to_thread(rays.remove, application)
            await asyncio.sleep(BEAT_SECONDS)
