"""Fork workers from a process that has imported their libraries already. A cold start takes from 1 to 10 seconds.

As a program, this is the `modelport` command with such workers. Tests that are marked `cold` get none.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import random
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

FOLDER = "TESTS_WARM_FOLDER"  # Of the warm processes' sockets. They end when it is removed.
SOURCE = "TESTS_WARM_SOURCE"  # The kind of warm process for the worker that holds the source model.

_OURS = ["modelport.build", "modelport.backends.onnx", "modelport.runtime.engines.onnx", "modelport.runtime.model"]
_TORCH = ["torch", "torch.onnx", "torch._dynamo", "onnxscript", "modelport.backends.torch"]
_TRANSFORMERS = ["transformers.modeling_utils", "transformers.pipelines", "transformers.generation.utils"]
KINDS = {
    "plain": [*_OURS, "modelport.cli"],
    "torch": [*_OURS, *_TORCH, *_TRANSFORMERS, "sentence_transformers", "modelport.backends.huggingface"],
    "tensorflow": [*_OURS, "tensorflow", "keras", "tf2onnx", "modelport.backends.tensorflow"],
    "openvino": [*_OURS, "openvino", "nncf", "modelport.backends.openvino"],
    "paddle": [*_OURS, "paddle", "paddle.inference", "paddle.static", "paddle.vision"],
    "executorch": [*_OURS, *_TORCH, "modelport.backends.executorch"],
}
_NOT_PRELOADED = ("modelport.build.deploy", "modelport.runtime.engines.onnx.lib")  # OpenVINO, and no module.
# By a word in the worker's name, or in what it is to preload.
_BY_WORD = {"executorch": "executorch", "paddle": "paddle", "openvino": "openvino", "nncf": "openvino"}
_BY_WORD |= {"ts-": "torch", "pt2": "torch", "torch": "torch", "tf-": "tensorflow", "savedmodel": "tensorflow"}
# A worker for which one of these differs starts cold, since they are read on import.
_READ_EARLY = ("PYTHON", "LANG", "LC_", "HF_", "TRANSFORMERS_", "OMP_", "ORT_", "KERAS_", "TF_USE", "MODELPORT_KERNELS")


def read_early(variables):
    return {name: value for name, value in variables.items() if name.startswith(_READ_EARLY)}


def stop_spinning():
    """ONNX Runtime's idle threads would take the core that the other test process needs."""
    import onnxruntime

    class Passive(onnxruntime.SessionOptions):
        def __init__(self):
            super().__init__()
            self.add_session_config_entry("session.intra_op.allow_spinning", "0")

    onnxruntime.SessionOptions = Passive


def warm_folder(env):
    """None if a process with these variables has to start cold."""
    folder = env.get(FOLDER)
    is_usual = folder and read_early(env) == read_early(json.loads(Path(folder, "variables").read_text()))
    return Path(folder) if is_usual else None


def install():
    from modelport.runtime.rpc import process

    cold = process.launch

    def launch(name, command, env, passed, group):
        if command[0] != sys.executable or len(passed) > 1 or (folder := warm_folder(env)) is None:
            return cold(name, command, env, passed, group)
        told = " ".join([name, *json.loads(command[-1])[4]])
        kinds = (kind for word, kind in _BY_WORD.items() if word in told)
        kind = env.get(SOURCE, "torch") if name == "source" else next(kinds, "plain")
        reading, writing = os.pipe()
        order = {"worker": command[-2:], "env": env, "cwd": str(Path.cwd()), "group": group}
        forked = Forked(connect(folder, kind), order, [writing, writing, *passed])
        os.close(writing)
        forked.stdout = os.fdopen(reading, "rb")
        return forked

    process.launch = launch


def run_command(arguments, cwd):
    """The `modelport` command, as subprocess.run would give it."""
    if (folder := warm_folder(os.environ)) is None:
        return subprocess.run([sys.executable, "-m", "modelport", *arguments], capture_output=True, text=True, cwd=cwd)
    with tempfile.TemporaryDirectory() as outputs:
        paths = Path(outputs, "stdout"), Path(outputs, "stderr")
        order = {"arguments": arguments, "env": dict(os.environ), "cwd": str(Path(cwd or "").absolute())}
        with paths[0].open("wb") as stdout, paths[1].open("wb") as stderr:
            forked = Forked(
                connect(folder, "plain"), order | {"group": os.getpgrp()}, [stdout.fileno(), stderr.fileno()]
            )
        return subprocess.CompletedProcess(arguments, forked.wait(), *(path.read_text() for path in paths))


def connect(folder, kind):
    """The first caller starts the process."""
    with contextlib.suppress(FileExistsError), (folder / f"{kind}.log").open("x") as log:
        variables = json.loads((folder / "variables").read_text())
        command = [sys.executable, "-P", "-u", __file__, "--serve", folder, kind]
        subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
    for _ in range(6000):
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError), contextlib.ExitStack() as cleanup:
            connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(str(folder / kind))
            cleanup.pop_all()
            return connection
        time.sleep(0.02)
    raise TimeoutError((folder / f"{kind}.log").read_text())


class Forked:
    """As much of Popen as a worker needs."""

    def __init__(self, connection, order, descriptors):
        """The first two `descriptors` become its stdout and stderr."""
        self._connection, self.returncode = connection, None
        socket.send_fds(connection, [b"\n"], descriptors)
        connection.sendall(json.dumps(order).encode() + b"\n")
        self.pid = self._read_number()

    def _read_number(self):
        return int(self._connection.recv(16, socket.MSG_WAITALL))

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)
        return None

    def wait(self, timeout=None):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._connection, select.POLLIN)
            if not waiting.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired("a forked worker", timeout)
            with self._connection:
                self.returncode = self._read_number()
        return self.returncode

    def kill(self):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def serve(folder, kind):
    listening = socket.create_server(str(folder / kind), family=socket.AF_UNIX)
    gc.disable()
    for name in KINDS[kind]:
        module = importlib.import_module(name)
        inner = pkgutil.walk_packages(module.__path__, f"{name}.") if name.startswith("modelport") else ()
        for each in inner:
            if not each.name.startswith(_NOT_PRELOADED):
                importlib.import_module(each.name)
    gc.collect()  # Or each worker's first collection of young objects would walk them all.
    gc.enable()
    stop_spinning()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while folder.exists():
        if select.select([listening], [], [], 1)[0]:
            with listening.accept()[0] as connection:
                if os.fork() == 0:
                    listening.close()
                    return supervise(connection)
    return None


def supervise(connection):
    """Tells the worker's process id, and later its exit status. Only in the worker does this return."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    descriptors = socket.recv_fds(connection, 1, 3)[1]
    order = json.loads(connection.makefile("rb").readline())
    if (pid := os.fork()) == 0:
        return order, descriptors
    try:
        for descriptor in descriptors:
            os.close(descriptor)
        connection.sendall(b"%16d" % pid)
        connection.sendall(b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def take_over(order, descriptors):
    from modelport.runtime.system import forks

    for standard in (1, 2):
        os.dup2(descriptors[standard - 1], standard)
        os.close(descriptors[standard - 1])
    os.setpgid(0, order["group"])
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(order["env"])
    forks._inherited_modules.clear()  # Nothing has run in them.
    tempfile.tempdir = None
    random.seed()
    sys.modules["numpy"].random.seed()
    importlib.invalidate_caches()
    if "arguments" in order:
        sys.argv = ["modelport", *order["arguments"]]
        sys.path.insert(0, "")
        return run_modelport()
    code, settings = order["worker"][0], json.loads(order["worker"][1])
    settings[2] = descriptors[2]
    sys.argv = ["-c", json.dumps(settings)]
    try:
        return exec(code, {"__name__": "__main__"})
    except Exception:
        traceback.print_exc()
        os._exit(1)


def run_modelport():
    sys.path[0] = str(Path.cwd())  # As with python -m.
    install()
    importlib.import_module("modelport.cli").main()


if __name__ == "__main__":
    if sys.argv[1:2] != ["--serve"]:
        run_modelport()
    elif forked := serve(Path(sys.argv[2]), sys.argv[3]):
        take_over(*forked)
