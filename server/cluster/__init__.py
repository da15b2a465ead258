"""Replicas on Ray Serve, behind one endpoint."""

from functools import partial
from importlib.util import find_spec

from radixserve.errors import LoadError
from radixserve.server.options import ServerOptions


def serve_replicas(model: str, options: ServerOptions) -> None:
    if options.nnodes > 1:
        raise LoadError("A replica's ranks share one machine. Leave out --nnodes, or else the replicas.")
    if not (find_spec("ray") and find_spec("aiohttp")):
        raise LoadError("--dp-size and --ray-address need Ray Serve. Run pip install 'radixserve[cluster]'.")
    # The router can be imported without any of these.
    from radixserve.server.cluster.deployment import deployed
    from radixserve.server.listening import listening
    from radixserve.server.startup import keep_torch_out

    keep_torch_out()
    with listening(options) as listener, deployed(model, options) as deployment:
        # These take seconds to import, which the replicas now spend loading.
        from radixserve.server.api.access import guarded
        from radixserve.server.cluster.fleet import Fleet
        from radixserve.server.cluster.gateway import create_gateway

        fleet = Fleet(deployment.wait_until_ready(), deployment.key)
        app = guarded(create_gateway(fleet, options), options)
        listener.run(app, partial(fleet.watch, deployment.reports), fleet.close)
