import dataclasses
import json
import shutil

import numpy as np
import onnx_ir as ir
import pytest
import soundfile

import modelport
from modelport.runtime.bundle.manifest import read_manifest, write_manifest
from modelport.runtime.system.gpu import this_gpu
from tests.backends.paddle.running import has_lite
from tests.driving import command, write_model

MODEL = """
    class Net(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.conv, self.hidden, self.head = nn.Conv1d(1, width, 8, 4), nn.Linear(width, 5), nn.Linear(5, 3)

        def forward(self, audio):
            print("a model may print")
            return {"logits": self.head(self.hidden(self.conv(audio[:, None]).relu().mean(2)).tanh())}

    def get_model(width: int = 4):
        return Net(width).eval()
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_model(folder / "net.py", MODEL)
    (folder / "clips").mkdir()
    for name, rate, channels in (("a.wav", 8000, 1), ("b.flac", 16000, 2)):
        soundfile.write(folder / "clips" / name, np.random.default_rng(0).normal(0, 0.1, (900, channels)), rate)
    flags = "--samples", "clips", "--sample-rate", 8000, "--width", 6, "--json"
    done = command("export", "net.py", "--to", "onnx,openvino", "-o", "out", *flags, cwd=folder)
    return folder, done


def test_json_is_the_report_alone_and_progress_goes_to_stderr(project):
    folder, done = project
    report = json.loads(done.stdout)
    assert report["chosen"] == "onnx-fp32" and report["source"]["latency_ms"] > 0
    assert [(c["format"], c["status"]) for c in report["candidates"]] == [
        ("onnx", "verified"),
        ("openvino", "verified"),
    ]
    assert all((folder / "out" / c["path"]).is_file() and c["latency_ms"] > 0 for c in report["candidates"])
    assert report["entries"][0]["signature"]["axes"]["audio_1"]["min"] == 8  # The kernel's width.
    assert "Building and verifying onnx-fp32" in done.stderr
    assert (folder / "out" / "report.html").is_file()


def test_run_reads_audio_at_the_rate_that_the_bundle_was_built_for(project, tmp_path):
    folder, _ = project
    command("run", "out", "--samples", "clips", "-o", tmp_path / "all.npz", cwd=folder)
    command("run", "out", "--samples", "clips/a.wav", "-o", tmp_path / "one.npz", cwd=folder)
    expected = modelport.load(folder / "out")(soundfile.read(folder / "clips/a.wav", dtype="float32")[0][None])[
        "logits"
    ]
    assert np.load(tmp_path / "all.npz").files == ["0/logits", "1/logits"]
    np.testing.assert_array_equal(np.load(tmp_path / "one.npz")["logits"], expected)
    assert (
        "--force"
        in command("run", "out", "--samples", "clips", "-o", tmp_path / "one.npz", cwd=folder, status=2).stderr
    )


@pytest.mark.slow
def test_bench_inspect_doctor_and_cache_describe_what_is_there(project):
    folder, _ = project
    results = json.loads(command("bench", "out", "--budget", 0.3, "--json", cwd=folder).stdout)["results"]
    assert [each["artifact"] for each in results] == ["onnx-fp32", "openvino-fp32"]
    assert all(each["latency_ms"] > 0 and each["memory_bytes"] > 1e7 for each in results)
    described = command("inspect", "out", cwd=folder).stdout
    assert "audio: float32[batch, audio_1]" in described and "Conv ×1" in described
    doctor = json.loads(command("doctor", "--json").stdout)
    assert "has not been run on a GPU" in doctor["gpu"]["note"] and (this_gpu().name or not doctor["gpu"]["pt2"])
    for name, each in doctor["formats"].items():
        if name == "paddle-lite" and not has_lite():
            assert not each["write"] and not each["run"] and "modelport env paddle-lite" in each["missing"]
        elif name not in ("trt", "tf-trt"):
            assert each == {"write": True, "run": True, "missing": None}
        elif this_gpu().missing:
            assert not each["write"] and not each["run"] and "NVIDIA GPU" in each["missing"]
    assert "holds 0 B" in command("cache", "--clear").stdout


def corrupted(project, tmp_path):
    """A copy whose `hidden` layer has changed."""
    bundle = shutil.copytree(project[0] / "out", tmp_path / "copy")
    graph = ir.load(bundle / "onnx-fp32/forward.onnx")
    weight = next(value for value in graph.graph.initializers.values() if sorted(value.shape) == [5, 6])
    weight.const_value = ir.tensor(weight.const_value.numpy() + 1, name=weight.name)
    ir.save(graph, bundle / "onnx-fp32/forward.onnx")
    return bundle


def test_verify_compares_checksums_and_then_golden_vectors(project, tmp_path):
    assert "reproduces its golden vectors" in command("verify", project[0] / "out").stdout
    bundle = corrupted(project, tmp_path)
    assert "forward.onnx" in command("verify", bundle, status=1).stderr
    with pytest.raises(modelport.VerificationError, match="checksum"):
        modelport.load(bundle)
    write_manifest(bundle, read_manifest(bundle))
    assert 'output "logits" differs' in command("verify", bundle, status=1).stderr


def test_on_another_cpu_load_replays_the_golden_vectors_and_falls_back(project, tmp_path):
    bundle = corrupted(project, tmp_path)
    manifest = read_manifest(bundle)
    elsewhere = (dataclasses.replace(manifest.cpu, name="Another CPU"),)
    artifacts = tuple(dataclasses.replace(each, verified_on=elsewhere) for each in manifest.artifacts)
    write_manifest(bundle, dataclasses.replace(manifest, artifacts=artifacts, fallback="openvino-fp32"))
    with pytest.warns(UserWarning, match="Falling back to openvino-fp32"):
        assert modelport.load(bundle).artifact == "openvino-fp32"
    with pytest.raises(modelport.VerificationError, match="wrong on this machine"):
        modelport.load(bundle, "onnx")


def test_diff_names_the_first_module_that_diverges(project, tmp_path):
    flags = "--samples", "clips", "--width", 6
    assert "agrees" in command("diff", "net.py", "out", *flags, cwd=project[0]).stdout
    found = command("diff", "net.py", corrupted(project, tmp_path), *flags, cwd=project[0], status=1).stdout
    assert 'diverges is "hidden" (Linear).' in found and "net.py:11" in found


def test_export_writes_nothing_if_one_format_fails(tmp_path):
    source = """
        class Net(nn.Module):
            def forward(self, x, *rest):
                return x + 1
        def get_model():
            return Net().eval()
        def get_samples():
            yield torch.ones(1, 2)
    """
    done = command(
        "export", write_model(tmp_path / "m.py", source), "--to", "onnx,ts-script", "-o", tmp_path / "out", status=1
    )
    assert "ts-script-fp32 failed" in done.stderr and "verified" in done.stdout
    assert not (tmp_path / "out").exists()
