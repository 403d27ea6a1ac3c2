"""Packaged models in the real Triton server."""

import runpy

import numpy as np
import pytest

import modelport
from modelport.runtime.core.tensors import read_case
from tests.build.deploy.real_server import INSTALLED, infer, serving, wait_until
from tests.build.deploy.served_bundle import package, parse, write_bundle
from tests.driving import ROOT, in_process
from tests.tiny_onnx import linear

pytestmark = pytest.mark.skipif(not INSTALLED, reason="needs MODELPORT_TRITON, a folder with nvidia-pytriton")
DENOISER = runpy.run_path(str(ROOT / "examples/streaming_denoiser.py"))
SUM = "(float[batch, 4] x, float[batch, 4] before) => (float[batch, 4] y, float[batch, 4] after) " + (
    "{ after = Add(x, before) y = Neg(after) }"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    modelport.export(linear(folder / "m.onnx"), None, folder / "linear", budget=1, threads=1)
    denoiser = DENOISER["get_model"]()
    in_process(denoiser.entries["step"])
    modelport.export(denoiser, DENOISER["get_samples"](8), folder / "denoiser", budget=1, threads=1)
    write_bundle(folder / "sum", parse(SUM), state={"after": "before"}, first={"before": np.float32([[1, 2, 3, 4]])})
    for name in ("linear", "denoiser", "sum"):
        package(folder / name, folder / "models", "--name", name)
    return folder


@pytest.fixture(scope="module")
def clients(folder):
    with serving(folder / "models", folder) as clients:
        yield clients


@pytest.mark.parametrize("protocol", ["http", "grpc"])
@pytest.mark.parametrize("model", ["linear", "denoiser"])
def test_it_gives_the_golden_vectors(folder, clients, protocol, model):
    cases = [read_case(path) for path in (folder / model / "golden").iterdir()]
    assert cases
    for case in cases:
        for name, got in infer(clients[protocol], model, case.inputs, case.outputs).items():
            np.testing.assert_allclose(got, case.outputs[name], rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_client_carries_the_state_of_the_streaming_example_from_an_empty_cache(folder, clients, protocol):
    stream = modelport.load(folder / "denoiser").stream()
    state = read_case(folder / "denoiser/state/step.npz").inputs
    assert state["memory"].shape == (1, 0, 128)
    for chunk in DENOISER["get_samples"](60):
        got = infer(clients[protocol], "denoiser", chunk | state, ["clean", "new_hidden", "new_memory"])
        state = {"hidden": got["new_hidden"], "memory": got["new_memory"]}
        np.testing.assert_allclose(got["clean"], stream(**chunk)["clean"], atol=1e-5)


def test_a_sequence_starts_from_the_bundles_initial_state(clients):
    """The stand-in cannot hand state back to the server, so only the first request shows anything."""
    got = infer(
        clients["grpc"],
        "sum",
        {"x": np.ones((1, 4), "f")},
        ["y"],
        sequence_id=1,
        sequence_start=True,
        sequence_end=True,
    )
    assert got["y"].tolist() == [[-2, -3, -4, -5]]


def test_a_running_server_takes_a_new_version_and_never_sees_the_work(folder, clients):
    package(folder / "linear", folder / "models", "--name", "linear")
    wait_until(lambda: clients["http"].is_model_ready("linear", "2"), (folder / "log").read_text)
    assert {each["name"] for each in clients["http"].get_model_repository_index()} == {"linear", "denoiser", "sum"}
    assert "modelport-work" not in (folder / "log").read_text()
