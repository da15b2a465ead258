"""Serves a model over HTTP."""

from radixserve.server.cluster import serve_replicas
from radixserve.server.listening import listening
from radixserve.server.options import ServerOptions
from radixserve.server.startup import SCHEDULER_MODULE, open_service


def serve(model: str, options: ServerOptions, scheduler_module: str = SCHEDULER_MODULE) -> None:
    """Run the server until it is told to stop. Tests and benchmarks may give their own scheduler module."""
    if options.dp_size > 1 or options.ray_address:
        return serve_replicas(model, options)
    with listening(options) as listener, open_service(model, options, scheduler_module) as service:
        # These import transformers, which takes seconds. The scheduler process must be started first.
        from radixserve.server.api.access import guarded
        from radixserve.server.api.app import create_app

        listener.run(guarded(create_app(service), options), service.link.deliver, service.link.close)
