"""Start the Triton server of the wheel nvidia-pytriton on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import tritonclient.grpc
import tritonclient.http

INSTALLED = os.environ.get("MODELPORT_TRITON")
VERSION = sysconfig.get_python_version()


def python_programs(folder):
    """The server's Python takes its packages from the python3 on the PATH. It needs the NumPy 1 beside the server."""
    venv.create(folder, symlinks=True)
    (folder / f"lib/python{VERSION}/site-packages/tests.pth").write_text(
        f"{INSTALLED}\n{sysconfig.get_path('purelib')}"
    )
    return folder / "bin"


def backends(folder):
    server = Path(INSTALLED, "pytriton/tritonserver")
    shutil.copytree(server / "backends", folder)
    stub = shutil.copy(server / f"python_backend_stubs/{VERSION}/triton_python_backend_stub", folder / "python")
    Path(stub).chmod(0o755)
    (folder / "onnxruntime").mkdir()
    shutil.copy(Path(__file__).with_name("fake_backend.py"), folder / "onnxruntime/model.py")
    return folder


def wait_until(condition, what):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline, what()
        time.sleep(0.1)


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(repository, folder):
    """Yields a client by the name of its protocol. The server looks for changes each second."""
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        http, grpc = one.getsockname()[1], other.getsockname()[1]
    (program := Path(INSTALLED, "pytriton/tritonserver/bin/tritonserver")).chmod(0o755)
    flags = {
        "model-repository": repository,
        "backend-directory": backends(folder / "backends"),
        "model-control-mode": "poll",
        "repository-poll-secs": 1,
        "http-address": "127.0.0.1",
        "http-port": http,
        "grpc-address": "127.0.0.1",
        "grpc-port": grpc,
        "allow-metrics": "false",
        "backend-config": "python,shm-default-byte-size=1048576",
    }
    command = [program, "--disable-auto-complete-config", *(f"--{flag}={value}" for flag, value in flags.items())]
    libraries = f"{sys.base_prefix}/lib:{INSTALLED}/nvidia_pytriton.libs"
    variables = os.environ | {
        "PATH": f"{python_programs(folder / 'python')}:{os.defpath}",
        "LD_LIBRARY_PATH": libraries,
    }
    with (log := folder / "log").open("w") as output:
        server = subprocess.Popen(command, env=variables, stdout=output, stderr=output, process_group=0)
    try:
        # The log says that HTTP has started before the thread that listens has.
        wait_until(lambda: (listens(http) and listens(grpc)) or server.poll() is not None, log.read_text)
        assert server.poll() is None, log.read_text()[-3000:]
        with (
            tritonclient.http.InferenceServerClient(f"127.0.0.1:{http}") as by_http,
            tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{grpc}") as by_grpc,
        ):
            yield {"http": by_http, "grpc": by_grpc}
    finally:
        server.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def infer(client, model, inputs, outputs, **options):
    protocol = tritonclient.http if isinstance(client, tritonclient.http.InferenceServerClient) else tritonclient.grpc
    given = []
    for name, array in inputs.items():
        given.append(protocol.InferInput(name, array.shape, tritonclient.utils.np_to_triton_dtype(array.dtype)))
        given[-1].set_data_from_numpy(array)
    result = client.infer(model, given, **options)
    return {name: result.as_numpy(name) for name in outputs}
