"""Connect to a Ray cluster, or start one that only this machine can reach."""

import contextlib
import logging
import os
import socket
import sys
import urllib.parse
from collections.abc import Iterator
from typing import Any
from unittest import mock

from modelport.runtime.core.errors import InputError, first_line, require
from modelport.runtime.system.cpu import default_threads

_CONNECT_SECONDS = 10
_CONNECT_TRIES = 3


@contextlib.contextmanager
def _keeping_stdout_clear() -> Iterator[None]:
    """Ray's native code logs there when a node dies, and stdout is for the result alone."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def connected(address: str) -> Iterator[Any]:
    """Yields the module `ray`."""
    with _keeping_stdout_clear():
        ray = _connect(address)
        try:
            yield ray
        finally:
            ray.shutdown()


def _connect(address: str) -> Any:
    require("ray", "ray", "--ray")
    if address.startswith("ray://"):
        require("grpc", "ray", "A ray:// address")
    host = "localhost" if address == "local" else None if address == "auto" else _reachable(address)
    if host in ("localhost", "127.0.0.1", "::1"):  # Otherwise Ray swaps loopback for the machine's outward address.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    settings: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address == "local":
        settings |= {"num_cpus": default_threads(), "include_dashboard": False}
    try:
        with without_api_server() if address == "local" else contextlib.nullcontext():
            _init(ray, address, settings)
    except Exception as error:
        raise InputError(
            f"Cannot use Ray at {address}: {first_line(error)}. Check the address, and `ray status`."
        ) from None
    return ray


def _init(ray: Any, address: str, settings: dict[str, Any]) -> None:
    """Behind a ray:// address, Ray forks a process for each client. Now and then it dies in gRPC's fork handlers."""
    for _ in range(_CONNECT_TRIES - 1):
        with contextlib.suppress(ConnectionAbortedError):
            ray.init(address, **settings)
            return
    ray.init(address, **settings)


def without_api_server() -> contextlib.AbstractContextManager[object]:
    """With the dashboard off, that process only gathers usage. It asks clouds' metadata servers even if that is off."""
    return mock.patch("ray._private.node.Node.start_api_server")


def _reachable(address: str) -> str:
    """Ray itself would keep trying for minutes."""
    try:
        parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        raise InputError(
            f'--ray "{address}" is not an address. Give HOST:PORT, ray://HOST:PORT, auto or local.'
        ) from None
    except OSError as error:
        raise InputError(
            f"No Ray cluster answers at {address}: {error.strerror or error}. Check the address."
        ) from None
    return parts.hostname
