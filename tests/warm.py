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
    "plain": _OURS,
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


def install():
    from modelport.runtime.rpc import process

    cold = process.launch

    def launch(name, command, env, passed, group):
        folder = env.get(FOLDER)
        is_usual = folder and command[0] == sys.executable and len(passed) == 1
        if not is_usual or read_early(env) != read_early(json.loads(Path(folder, "variables").read_text())):
            return cold(name, command, env, passed, group)
        told = " ".join([name, *json.loads(command[-1])[4]])
        kinds = (kind for word, kind in _BY_WORD.items() if word in told)
        kind = env.get(SOURCE, "torch") if name == "source" else next(kinds, "plain")
        return Forked(connect(Path(folder), kind), command, env, passed[0], group)

    process.launch = launch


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

    def __init__(self, connection, command, env, channel, group):
        self._connection, self.returncode = connection, None
        reading, writing = os.pipe()
        self.stdout = os.fdopen(reading, "rb")
        socket.send_fds(connection, [b"\n"], [channel, writing])
        os.close(writing)
        order = {"command": command, "env": env, "cwd": str(Path.cwd()), "group": group}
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
    channel, output = socket.recv_fds(connection, 1, 2)[1]
    order = json.loads(connection.makefile("rb").readline())
    if (pid := os.fork()) == 0:
        return order, channel, output
    try:
        os.close(channel)
        os.close(output)
        connection.sendall(b"%16d" % pid)
        connection.sendall(b"%16d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def become_worker(order, channel, output):
    from modelport.runtime.system import forks

    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.close(output)
    os.setpgid(0, order["group"])
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(order["env"])
    forks._inherited_modules.clear()  # Nothing has run in them.
    tempfile.tempdir = None
    random.seed()
    sys.modules["numpy"].random.seed()
    importlib.invalidate_caches()
    *_, code, settings = order["command"]
    settings = json.loads(settings)
    settings[2] = channel
    sys.argv = ["-c", json.dumps(settings)]
    try:
        exec(code, {"__name__": "__main__"})
    except Exception:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        if forked := serve(Path(sys.argv[2]), sys.argv[3]):
            become_worker(*forked)
    else:
        sys.path[0] = str(Path.cwd())  # As with python -m.
        install()
        importlib.import_module("modelport.cli").main()
