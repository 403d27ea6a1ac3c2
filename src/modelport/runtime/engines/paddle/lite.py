"""Paddle-Lite files for x86, in a process of Paddle-Lite's own interpreter."""

import contextlib
import os
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.paddle import lite_server
from modelport.runtime.engines.paddle.lite_programs import cannot_run, last_words, lite_python
from modelport.runtime.engines.runner import Runner, Settings


class _Server:
    """Paddle-Lite aborts on any error, so the process is started again by the next call."""

    def __init__(self, folder: Path, signature: Signature) -> None:
        self._command = [str(lite_python()), "-I", lite_server.__file__, str(folder), *signature.input_names]
        self._signature, self._lock = signature, threading.Lock()
        self._start()

    def _start(self) -> None:
        with contextlib.ExitStack() as stack:
            self._log = stack.enter_context(tempfile.TemporaryFile())
            pipe = subprocess.PIPE
            self._process = stack.enter_context(
                subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=self._log)
            )
            stack.callback(self._process.kill)
            self._stop = weakref.finalize(self, _close, stack.pop_all(), os.getpid())
        self._answer()

    def _answer(self) -> list[Array]:
        assert self._process.stdout is not None
        arrays = lite_server.receive(self._process.stdout)
        if arrays is None:
            status = self._process.wait()
            self._log.seek(0)
            words = last_words(status, self._log.read())
            self._stop()
            raise RuntimeError(f"Paddle-Lite {words}")
        return arrays

    def __call__(self, inputs: Tensors) -> Sequence[Array]:
        with self._lock:
            if not self._stop.alive:
                self._start()
            assert self._process.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                lite_server.send(self._process.stdin, [inputs[name] for name in self._signature.input_names])
            outputs = zip(self._answer(), self._signature.outputs, strict=True)
        # Paddle-Lite has no tensors of rank 0.
        return [array.reshape(()) if not spec.shape and array.size == 1 else array for array, spec in outputs]


def _close(stack: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked child leaves its parent's process alone.
        with contextlib.suppress(BrokenPipeError):
            stack.close()


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    if reason := cannot_run(settings.options.get("valid_targets", "x86")):
        raise InputError(f"This Paddle-Lite artifact cannot run here: {reason}. Open it on the device itself.")
    return _Server(path, signature)


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    """A predictor shows only its outputs."""
    return _Server(path, signature)(inputs)
