"""The replicas as an application on Ray Serve, which places, watches and restarts them."""

import contextlib
import dataclasses
import logging
import secrets
import time
from collections.abc import Iterator
from typing import Any

from radixserve.errors import LoadError
from radixserve.server.cluster import rays, shares
from radixserve.server.cluster.rays import ray, serve
from radixserve.server.cluster.replica import Replica
from radixserve.server.cluster.roster import BEAT_SECONDS, Report, Roster
from radixserve.server.link import SchedulerGone
from radixserve.server.options import ServerOptions

log = logging.getLogger(__name__)

HEALTH_SECONDS = 1  # between Serve's checks
REMINDER_SECONDS = 30
QUIET = {"log_level": "WARNING", "enable_access_log": False}


class Deployment:
    def __init__(self, model: str, options: ServerOptions) -> None:
        self.name, self.key = f"radixserve-{secrets.token_hex(4)}", secrets.token_hex()
        nodes = list(rays.nodes().values())
        model, options = shares.portable(model, options)
        options = dataclasses.replace(options, api_key=self.key, device=shares.device_of(options, nodes))
        self._size, self._demands = options.dp_size, shares.demands(options, nodes)
        needed, found = self._size * self._demands["num_gpus"], sum(node.get("GPU", 0) for node in nodes)
        if needed > found and not options.ray_address:  # Another's cluster may grow.
            raise LoadError(
                f"--dp-size times --tp-size is {needed:g} GPUs, but Ray finds {found:g}. "
                "Lower them, or use --device cpu."
            )
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        self._roster: Any = (
            ray.remote(Roster).options(num_cpus=0, max_restarts=-1, scheduling_strategy=here).remote()
        )
        self._application = serve.deployment(
            Replica,
            num_replicas=self._size,
            ray_actor_options=self._demands,
            health_check_period_s=HEALTH_SECONDS,
            graceful_shutdown_wait_loop_s=0,  # The gateway has drained them.
        ).bind(model, options, self._roster)

    def start(self) -> None:
        serve.start(proxy_location="Disabled", logging_config=QUIET)
        target = serve.RunTarget(self._application, self.name, route_prefix=None, logging_config=QUIET)
        serve.run_many(
            [target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False
        )

    def wait_until_ready(self) -> list[Report]:
        ready: dict[str, Report] = {}
        reminded = time.monotonic()
        while len(ready) < self._size:
            time.sleep(BEAT_SECONDS / 2)
            status = serve.status().applications[self.name]
            for report in ray.get(self._roster.take.remote()):
                if report.url:
                    ready[report.id] = report
                elif report.trouble:
                    raise LoadError(report.trouble)
            details = " ".join(each.message for each in status.deployments.values()) or status.message
            if status.status == "DEPLOY_FAILED":
                raise LoadError(f"Ray could not start the replicas. {details}")
            if time.monotonic() - reminded > REMINDER_SECONDS:
                reminded = time.monotonic()
                log.info("%d of %d replicas are ready. %s", len(ready), self._size, details)
        return list(ready.values())

    async def reports(self) -> list[Report] | None:
        """None while Ray restarts the roster."""
        try:
            reports: list[Report] = await self._roster.take.remote()
        except ray.exceptions.ActorUnavailableError:
            return None
        except ray.exceptions.RayError as error:
            raise SchedulerGone(f"The Ray cluster is lost: {' '.join(str(error).split())}") from error
        return reports


@contextlib.contextmanager
def deployed(model: str, options: ServerOptions) -> Iterator[Deployment]:
    with rays.connected(options.ray_address):
        deployment = Deployment(model, options)
        try:
            deployment.start()
            yield deployment
        finally:
            # Our own Ray takes the replicas with it, but gives their tiers no time to write.
            if options.ray_address or options.tiered:
                rays.remove(deployment.name)
