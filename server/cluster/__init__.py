"""Data parallelism: several replicas of the server, as Ray actors, behind one gateway.

client ──HTTP──> gateway.py ──> proxy.py ──HTTP──> replica.py, a whole server in a Ray actor
                                   │                   ^
                     router.py <── replica_set.py <── supervisor.py, which starts, polls and replaces them
"""

from functools import partial
from importlib.util import find_spec

from radixserve.errors import LoadError
from radixserve.server.options import ServerOptions


def serve_replicas(model: str, options: ServerOptions) -> None:
    """Start the replicas, and run the gateway in this process until it is told to stop."""
    if options.nnodes > 1:
        raise LoadError("A replica's ranks share one machine. Leave out --nnodes, or else the replicas.")
    if not (find_spec("ray") and find_spec("aiohttp")):
        raise LoadError("--dp-size and --ray-address need Ray. Run pip install 'radixserve[cluster]'.")
    # These are imported here, so that router.py can be imported without Ray or a web library.
    from radixserve.server.cluster.supervisor import supervised
    from radixserve.server.listening import listening
    from radixserve.server.startup import keep_torch_out

    keep_torch_out()
    with listening(options) as listener, supervised(model, options) as supervisor:
        # These imports take seconds, so they overlap with the replicas' loading of the model.
        from radixserve.server.api.access import guarded
        from radixserve.server.cluster.gateway import create_gateway
        from radixserve.server.cluster.replica_set import ReplicaSet

        replicas = ReplicaSet(supervisor.wait_until_ready(), supervisor.api_key)
        app = guarded(create_gateway(replicas, options), options)
        listener.run(app, partial(replicas.watch, supervisor.poll), replicas.close)
