"""Starts or joins Ray, with nothing that listens or looks outside the cluster. Import Ray only from here."""

import contextlib
import logging
import os
import secrets
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from radixserve.engine.lifeline import take_along
from radixserve.errors import load_errors
from radixserve.ops import host
from radixserve.server.cluster.shares import Resources

# Ray reads these as it is imported. Without the first, it binds to all interfaces, and learns its own
# address by routing to a public one, even if it is given 127.0.0.1. A node's address stays its own.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

import ray
from ray import serve

__all__ = ["ray", "serve"]

LOOPBACK = "127.0.0.1"
OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray takes; requests do not pass through it


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """To the cluster at `address`, or else to one of our own, which ends with this process."""
    try:
        with mock.patch("ray._private.utils.set_sigterm_handler"):  # Ours must stay.
            if address:
                with load_errors(f"Cannot join the Ray cluster at {address}. Run this on one of its nodes"):
                    ray.init(address, logging_level=logging.ERROR)
            else:
                with load_errors("Cannot start Ray"), _taking_children_along():
                    _start()
        yield
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _taking_children_along() -> Iterator[None]:
    """Ray's agents would outlive a sudden end by a minute, trying to report it."""
    import psutil  # Ray brings it.

    try:
        yield
    finally:
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(ProcessLookupError):
                take_along(child.pid)


def _start() -> None:
    # Any user of this machine could otherwise run code through Ray's ports.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    os.environ.setdefault("RAY_worker_niceness", "0")  # At Ray's 15, any other process starves a replica.
    # Even with the dashboard and usage reports off, their process starts and asks three clouds for metadata.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=host.usable_cores(),
            resources={"TPU": 0},  # Looking for these can ask for metadata too.
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
            _node_ip_address=LOOPBACK,
        )


def node_host() -> str:
    """This node's address, as a URL has it."""
    address: str = ray.util.get_node_ip_address()
    return f"[{address}]" if ":" in address else address


def confine_replica() -> None:
    """Once a replica is built, Serve opens a gRPC port for it on every interface, and has no option."""
    module: Any = sys.modules["ray.serve._private.replica"]
    bind = module.add_port_to_grpc_server
    module.add_port_to_grpc_server = lambda server, at: bind(server, at.replace("[::]", node_host()))


def nodes() -> dict[str, Resources]:
    known: list[dict[str, Any]] = ray.nodes()
    return {node["NodeID"]: node["Resources"] for node in known if node["Alive"]}


def remove(application: str) -> None:
    """Serve would keep it running for ever. Serve itself goes too, if it has nothing else to do."""
    status = serve.status()
    if status.proxies or status.applications.keys() - {application}:
        serve.delete(application)
    else:
        serve.shutdown()
