"""The worker's side: answer calls until the parent hangs up."""

import atexit
import contextlib
import faulthandler
import gc
import importlib
import os
import pkgutil
import resource
import socket
import traceback
from pathlib import Path

from modelport.runtime.core.progress import listening
from modelport.runtime.rpc import wire

_TELLING_SECONDS = 1.0
_YOUNG_OBJECTS = 20_000  # With Python's 700, a seventh of the time of importing a framework goes on collecting.


def serve(descriptor: int, verbose: bool, preload: list[str], observer: tuple[str, int] | None) -> None:
    if observer:
        pkgutil.resolve_name(observer[0])(observer[1])
    _prepare_to_crash(verbose)
    # Registered first, so it runs last: every clean-up is done, and the slow teardown of frameworks is skipped.
    atexit.register(os._exit, 0)
    gc.set_threshold(_YOUNG_OBJECTS)
    pid = os.getpid()
    for module in preload:
        with contextlib.suppress(Exception):  # The task that needs it will say what is wrong.
            importlib.import_module(module)
    with socket.socket(fileno=descriptor) as channel, channel.makefile("rb") as calls:
        channel.set_inheritable(False)
        channel.sendall(b"ready\n")
        for call in calls:
            try:
                with listening(lambda detail: channel.sendall(wire.encode_progress(detail)), _TELLING_SECONDS):
                    outcome = wire.run_call(call)
            except BaseException as error:
                if verbose:
                    traceback.print_exc()
                outcome = wire.encode_error(error)
            if os.getpid() != pid:  # A task forked, and its copy must not answer too.
                os._exit(0)
            channel.sendall(outcome)


def _prepare_to_crash(verbose: bool) -> None:
    """Leave no core file in the user's folder, and be the kernel's first choice when memory runs out."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Or the first worker would take the whole GPU.
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if verbose:
        faulthandler.enable()
