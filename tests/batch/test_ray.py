import ipaddress
import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

import modelport
from modelport.batch import parcel
from modelport.batch.cluster import connected
from modelport.batch.inputs import files_read
from modelport.batch.jobs import read_jobs
from tests.driving import command
from tests.tiny_onnx import linear, weight


def write_jobs(folder, count):
    jobs = [{"source": linear(folder / f"{n}.onnx", seed=n).name, "output": f"out/{n}"} for n in range(count)]
    (folder / "jobs.yaml").write_text(json.dumps({"defaults": {"to": "onnx", "budget": 1}, "jobs": jobs}))
    return folder / "jobs.yaml"


def test_a_job_runs_from_its_parcel_when_its_files_are_gone(tmp_path):
    (project := tmp_path / "project").mkdir()
    source = linear(tmp_path / "élsewhere.onnx")
    np.save(project / "x.npy", np.ones((2, 4), "f"))
    (project / "jobs.yaml").write_text(
        f"jobs: [{{source: {source}, samples: x.npy, output: out, to: onnx, budget: 1}}]"
    )
    (job,) = read_jobs(project / "jobs.yaml")
    moved, files = parcel.outbound(job, files_read(job))
    source.unlink()
    project.rename(tmp_path / "gone")
    result, bundle = parcel.run_parcel(moved, files, 1, modelport.__version__)
    assert result.verdict == "verified"
    parcel.unpack(bundle, tmp_path / "back")
    assert modelport.load(tmp_path / "back").artifact == "onnx-fp32"


def assert_private(process):
    family = process.children(recursive=True)
    assert not any("dashboard.py" in " ".join(each.cmdline()) for each in family)  # It would ask metadata servers.
    listening = [c.laddr.ip for each in family for c in each.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening


def test_a_batch_finishes_while_one_of_two_nodes_is_killed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, Path(__file__).with_name("two_nodes.py")], **pipes) as cluster:
        address, second = cluster.stdout.readline().split()
        assert_private(psutil.Process(cluster.pid))
        arguments = [sys.executable, "-m", "modelport", "batch", write_jobs(tmp_path, 4), "--ray", address, "--json"]
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, **pipes) as batch:
            assert any(second[:8] in line for line in batch.stderr)
            time.sleep(0.5)
            print(file=cluster.stdin, flush=True)
            output, errors = batch.communicate(timeout=300)
    assert batch.returncode == 0, errors
    assert max(job["attempts"] for job in json.loads(output)["jobs"]) > 1
    for n in range(4):
        np.testing.assert_allclose(
            modelport.load(tmp_path / f"out/{n}")(np.eye(4, dtype="f"))["y"], weight(4, 4, seed=n)
        )


def test_a_job_from_a_ray_client_takes_the_cpu_that_an_actor_leaves_free(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, Path(__file__).with_name("shared_node.py")], **pipes) as cluster:
        _, address = cluster.stdout.readline().split()
        assert_private(psutil.Process(cluster.pid))
        arguments = [sys.executable, "-m", "modelport", "batch", write_jobs(tmp_path, 1), "--ray", address, "--json"]
        done = subprocess.run(arguments, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "Other work held 1 of the node's 2 CPUs" in json.loads(done.stdout)["jobs"][0]["warnings"][-1]
    assert json.loads((tmp_path / "out/0/manifest.json").read_text())["threads"] == 1


DROPPED = ConnectionAbortedError(
    "Initialization failure from server:\nTraceback (most recent call last):\n"
    '  File "proxier.py", line 757, in Datapath\n    raise RuntimeError(\n'
    "RuntimeError: Starting Ray client server failed.\n"
)


@pytest.fixture
def proxy(monkeypatch):
    """An address that answers, and a stand-in for `ray.init`, since the real proxy cannot be made to fail at will."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    with socket.create_server(("127.0.0.1", 0)) as server, mock.patch("ray.init") as init:
        yield f"ray://127.0.0.1:{server.getsockname()[1]}", init


def test_a_client_that_the_proxy_drops_connects_again(proxy):
    address, init = proxy
    init.side_effect = [DROPPED, None]
    with connected(address):
        assert init.call_count == 2


@pytest.mark.parametrize(
    ("error", "tries", "cause"),
    [(DROPPED, 3, "Starting Ray client server failed"), (RuntimeError("Version mismatch"), 1, "Version mismatch")],
)
def test_a_failure_to_connect_that_lasts_gives_its_cause(proxy, error, tries, cause):
    address, init = proxy
    init.side_effect = error
    with pytest.raises(modelport.InputError, match=cause) as refusal, connected(address):
        pass
    assert "Traceback" not in str(refusal.value)
    assert init.call_count == tries


def test_a_ray_address_without_the_client_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(modelport.InputError, match=r"ray://.*modelport\[ray\]"), connected("ray://127.0.0.1:1"):
        pass


def test_a_local_cluster_reports_a_failed_job_and_does_the_rest(tmp_path):
    jobs = write_jobs(tmp_path, 2)
    (tmp_path / "0.onnx").write_text("not a model")
    first, second = json.loads(command("batch", jobs, "--ray", "local", "--json", status=1).stdout)["jobs"]
    assert first["error"].startswith("0.onnx is truncated")
    assert second["verdict"] == "verified"
