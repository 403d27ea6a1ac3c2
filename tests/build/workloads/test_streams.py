"""Streaming entries: state is carried, checked over long runs, and kept in the bundle."""

import json
import runpy

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import modelport
from modelport.build.reference.streams import Streams
from modelport.build.verify.drift import check_streams
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Case, write_case
from tests.build.deploy.served_bundle import package, read_config
from tests.driving import ROOT, command, in_process

EXAMPLE = ROOT / "examples/streaming_denoiser.py"
SUM = """<ir_version: 8, opset_import: ["": 18]>
    total (float[batch, 4] x, float[batch, 4] before) => (float[batch, 4] y, float[batch, 4] after) {
        after = Add(x, before)  y = Tanh(after) }"""


@pytest.fixture(scope="module")
def denoiser(tmp_path_factory):
    example, folder = runpy.run_path(str(EXAMPLE)), tmp_path_factory.mktemp("denoiser") / "out"
    model = example["get_model"]()
    source = in_process(model.entries["step"])
    report = modelport.export(model, {"step": example["get_samples"]()}, folder, precision="fp32,int8", budget=10)
    return source, folder, report


def test_a_stream_gives_the_sources_answers_from_an_empty_cache_and_again_after_a_reset(denoiser):
    source, folder, _ = denoiser
    stream, chunks = modelport.load(folder).stream("step"), torch.randn(70, 3, 160)
    for _ in range(2):
        hidden = memory = None
        for chunk in chunks:
            with torch.no_grad():
                clean, hidden, memory = source(chunk, hidden, memory).values()
            np.testing.assert_allclose(stream(chunk.numpy())["clean"], clean, atol=1e-4)
        assert stream.state["memory"].shape == (3, 50, 128)
        stream.reset()


def test_the_report_gives_each_precisions_drift_and_chunk_times(denoiser):
    (exact,), (lossy,) = (candidate.streams for candidate in denoiser[2].candidates)
    assert [candidate.status for candidate in denoiser[2].candidates] == ["verified", "verified"]
    assert exact.longest == lossy.longest == 300
    assert 20 < lossy.end_snr_db < 80 < exact.end_snr_db
    assert 0 < exact.p50_ms <= exact.p99_ms and exact.real_time_factor > 0
    assert "real-time factor" in (denoiser[1] / "report.html").read_text().lower()


def test_the_commands_take_a_streaming_bundle(denoiser, tmp_path):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.full((1, 160), 0.1 * number, np.float32))
    results = json.loads(command("run", denoiser[1], "--samples", tmp_path, "--json").stdout)
    assert [len(each["outputs"]["new_memory"][0]) for each in results] == [1, 2, 3]
    command("verify", denoiser[1])
    assert "onnx-int8" in command("bench", denoiser[1], "--samples", tmp_path, "--budget", 1).stdout


def test_tritons_client_is_told_to_carry_a_cache_that_starts_empty(denoiser, tmp_path):
    (model,) = package(denoiser[1], tmp_path / "models", "--name", "denoiser")
    config = read_config(tmp_path / "models/denoiser")
    assert not config.HasField("sequence_batching")
    assert [port.name for port in config.input] == ["audio", "hidden", "memory"]
    assert any('send back "new_hidden" as "hidden", "new_memory" as "memory"' in note for note in model["notes"])


def test_an_onnx_source_streams_with_its_pairs_as_a_flag(tmp_path):
    onnx.save(onnx.parser.parse_model(SUM), tmp_path / "sum.onnx")
    np.savez(tmp_path / "chunk.npz", x=np.full((1, 4), 0.01, np.float32))
    flags = "--state", "after=before", "--samples", tmp_path / "chunk.npz"
    command("export", tmp_path / "sum.onnx", "--to", "onnx", "-o", tmp_path / "out", *flags)
    stream = modelport.load(tmp_path / "out").stream()
    assert [stream(np.ones((2, 4), np.float32))["after"][1, 0] for _ in range(3)] == [1, 2, 3]
    command("diff", tmp_path / "sum.onnx", tmp_path / "out", "--samples", tmp_path / "chunk.npz")


@pytest.mark.parametrize(
    ("state", "message"),
    [("after", "write OUTPUT=INPUT"), ("later=before", 'comes from "later"'), ("after=earlier", 'goes to "earlier"')],
)
def test_a_wrong_pair_is_named(tmp_path, state, message):
    onnx.save(onnx.parser.parse_model(SUM), tmp_path / "sum.onnx")
    with pytest.raises(modelport.InputError, match=message):
        modelport.export(tmp_path / "sum.onnx", [np.ones((1, 4), np.float32)], tmp_path / "out", state=state)


class Counting(nn.Module):
    """Changes its ways after 200 chunks, which no single call of the samples shows."""

    def forward(self, x, seen):
        return x * (2 if int(seen.sum()) >= 200 else 1), seen + 1


def test_what_goes_wrong_only_late_in_a_stream_is_right_or_refused(tmp_path):
    first = {"x": torch.ones(1, 3), "seen": torch.zeros(1)}
    try:
        modelport.export(in_process(Counting().eval()), [first], tmp_path / "out", state="output_1=seen", budget=1)
    except modelport.VerificationError:
        assert not (tmp_path / "out").exists()
    else:
        stream = modelport.load(tmp_path / "out").stream()
        assert [stream(first["x"])["output_0"][0, 0] for _ in range(202)][198:] == [1, 1, 2, 2]


@pytest.mark.parametrize("usual", [{"after": (np.array(1.0),)}, None], ids=["exact", "lossy"])
@pytest.mark.parametrize(("gain", "passes"), [(1.0, True), (1.0009, False)])
def test_an_error_that_passes_each_call_is_caught_once_it_feeds_on_itself(tmp_path, usual, gain, passes):
    one, chunks = np.ones(4, np.float32), [tmp_path / f"{number}.npz" for number in range(300)]
    for path in chunks:
        write_case(path, Case({"before": one} if path is chunks[0] else {}, {"after": one}))
    streams = Streams({"after": "before"}, chunks[0], (tuple(chunks),))
    drift = check_streams(
        lambda inputs: {"after": inputs["before"] * np.float32(gain)}, "step", streams, Gate(), usual, {}
    )
    assert bool(drift.mismatches if usual else drift.shortfall) != passes
    assert (drift.info.end_snr_db < drift.info.start_snr_db) != passes
