import dataclasses
import json
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
import torch

import modelport
from modelport.latency.calibrate import _shares
from modelport.latency.profile import read_profile, write_profile
from tests.build.test_like import network, samples
from tests.driving import command, write_model
from tests.tiny_onnx import convolutional

pytestmark = pytest.mark.slow

ELSEWHERE = Path(__file__).with_name("profile-format-1.json")
BASE_ONLY = """
import sys
sys.modules.update(dict.fromkeys(["torch", "scipy", "sklearn", "openvino", "onnxscript", "tensorflow", "PIL"]))
from modelport.cli import main
main()
"""


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    """It was killed in mid-run, and then resumed."""
    path = tmp_path_factory.mktemp("device") / "dévice 1.json"
    arguments = [sys.executable, "-c", BASE_ONLY, "latency", "calibrate", "-o", path, "--threads", "1", "--budget"]
    with subprocess.Popen([*arguments, "16"], stderr=subprocess.DEVNULL) as first:
        while not path.exists() and first.poll() is None:
            time.sleep(0.05)
        first.kill()
    before = read_profile(path)
    subprocess.run([*arguments, "5"], check=True, capture_output=True)
    return path, before


def test_a_killed_calibration_keeps_its_timings_and_resumes(profile):
    path, before = profile
    after = read_profile(path)
    assert 0 < before.networks < after.networks
    assert all(after.tables[kind].rows[: len(table.rows)] == table.rows for kind, table in before.tables.items())
    assert after.errors


def test_more_time_goes_to_the_theme_that_is_predicted_worst():
    even = dataclasses.replace(read_profile(ELSEWHERE), errors={"images": 0.1, "recurrent": 0.1})
    before, after = _shares(even), _shares(dataclasses.replace(even, errors={"images": 0.1, "recurrent": 0.4}))
    assert after["recurrent"] / after["images"] == pytest.approx(4 * before["recurrent"] / before["images"])


def test_another_devices_profile_and_other_files_are_kept(profile, tmp_path):
    assert "its threads is 1" in command("latency", "calibrate", "-o", profile[0], "--threads", 2, status=2).stderr
    (tmp_path / "notes.json").write_text("{}")
    assert (
        "never replaced" in command("latency", "calibrate", "-o", tmp_path / "notes.json", "--force", status=2).stderr
    )


def test_predict_takes_a_model_file_in_either_precision(profile, tmp_path):
    source = """
        def get_model(width: int = 8):
            return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 64))
        def get_samples():
            return [torch.randn(9, 64)]
    """
    path = write_model(tmp_path / "net.py", source)
    flags = "--profile", profile[0], "--width", 256, "--precision", "int8", "--rescale", "--json"
    found = json.loads(command("latency", "predict", path, *flags).stdout)
    assert found["low_ms"] < found["latency_ms"] < found["high_ms"]
    assert sum(each["kind"].startswith(("OwnProduct.Int8", "OwnPointwise.Int8")) for each in found["kernels"]) == 2
    assert found["shapes"] == {"input": [9, 64]}
    assert found["scale"] != 1


def test_a_new_profile_answers_for_the_winner_and_a_released_one_as_before(profile, tmp_path):
    source = network(tmp_path / "model.onnx", width=1024)
    modelport.export(source, samples(), tmp_path / "out", precision="int8,fp32", with_kernels=True)
    new, released = modelport.LatencyPredictor(profile[0]), modelport.LatencyPredictor(ELSEWHERE)
    shapes = {"x": (1, 200, 64)}
    built, plain = new.predict(tmp_path / "out", shapes=shapes), new.predict(source, shapes=shapes, precision="fp32")
    assert (built.artifact, plain.artifact) == ("onnx-int8-kernels", "onnx-fp32")
    assert sum(each.op.startswith("ai.modelport.") for each in built.kernels) == 3
    guessed, forced = (new.predict(source, shapes=shapes, precision=each) for each in (None, "int8"))
    assert guessed.low_ms <= forced.latency_ms <= guessed.high_ms
    assert guessed.latency_ms == pytest.approx(min(forced.latency_ms, plain.latency_ms), rel=0.06)
    assert released.predict(source, shapes=shapes) == released.predict(source, shapes=shapes, precision="fp32")
    assert released.predict(source, shapes=shapes, precision="int8").artifact == "onnx-int8"


def test_a_module_is_traced_in_this_process_and_left_as_it_was(monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    predictor, module = modelport.LatencyPredictor(ELSEWHERE), torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3))
    graph = predictor.load(module, torch.randn(1, 16, 20, 20))
    assert max(each.sizes["work"] for each in graph.kernels) == 18 * 18 * 16 * 16 * 9
    assert predictor.predict(graph) == predictor.predict(module, torch.randn(1, 16, 20, 20))
    assert module.training


def test_only_the_profiles_own_device_can_be_timed(tmp_path):
    other = read_profile(ELSEWHERE)
    write_profile(tmp_path / "other.json", dataclasses.replace(other, cpu=dataclasses.replace(other.cpu, name="Other")))
    with pytest.raises(modelport.InputError, match="the profile is of Other"):
        modelport.LatencyPredictor(tmp_path / "other.json").rescale()


def test_evaluate_scores_each_method_and_plots_names_as_text(profile, tmp_path):
    names = {"a.onnx": 8, "<b>&'.onnx": 48, "c.ONNX": 200}
    for name, size in names.items():
        onnx.save(convolutional(size), tmp_path / name, "protobuf")
    flags = "--profile", profile[0], "--budget", 0.1, "-o", tmp_path / "plot.svg", "--json"
    found = json.loads(command("latency", "evaluate", tmp_path, *flags).stdout)
    assert {each["name"] for each in found["models"]} == set(names)
    assert len({each["method"] for each in found["scores"]}) == 6
    close = [abs(each["predicted_ms"] / each["measured_ms"] - 1) <= 0.1 for each in found["models"]]
    assert found["scores"][0]["within"] == pytest.approx(sum(close) / 3)
    titles = [each.text for each in ElementTree.parse(tmp_path / "plot.svg").findall(".//{*}path/{*}title")]
    assert {title.partition(":")[0] for title in titles} == set(names)
