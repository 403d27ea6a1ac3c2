"""A search for a GPU, in processes for which the CPU stands in as one. Nothing is compiled here."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import modelport
from tests.backends.torch.device.models import DEVICE, Tagger, assert_answers, tokens
from tests.driving import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(DEVICE != "cpu", reason="the other tests have a real GPU")]

MODEL_FILE = """
import torch
from tests.backends.torch.device.models import Tagger, tokens

def get_model():
    torch.manual_seed(0)
    return Tagger().eval()

def get_samples():
    return [tokens(1, 3 + seed % 9, seed) for seed in range(4)]
"""


def with_stand_in(folder, *arguments):
    paths = [Path(__file__).with_name("stand_in"), ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "CXX": "no-such-compiler"}
    line = [sys.executable, "-m", "modelport", *arguments, "--threads", "1", "--json"]
    done = subprocess.run(line, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    (folder / "model.py").write_text(MODEL_FILE)
    return folder, with_stand_in(folder, "optimize", "model.py", "--device", "cuda", "--thorough", "-o", "out")


def test_the_default_is_on_the_gpu_though_the_fallback_is_faster(searched):
    folder, report = searched
    manifest = json.loads((folder / "out/manifest.json").read_text())
    found = {each["name"]: each for each in report["candidates"]}
    assert manifest["default"].startswith("pt2-fp32-cuda") and manifest["fallback"] == "onnx-fp32"
    assert manifest["format_version"] == 6 and report["gpu"] == "A stand-in"
    assert found["pt2-fp32-cuda-graphs-padded"]["status"] == "verified"
    assert "needs a C++ compiler" in found["pt2-fp32-cuda-compiled"]["reason"]
    shutil.copytree(folder / "out", folder / "tuned")
    assert with_stand_in(folder, "tune", "tuned", "--budget", "0.1")["chosen"] == manifest["default"]


def test_new_weights_are_built_like_it(searched):
    report = with_stand_in(searched[0], "optimize", "model.py", "--like", "out", "-o", "again")
    assert (report["like"]["outcome"], report["chosen"]) == ("repeated", searched[1]["chosen"])


def test_without_the_gpu_it_falls_back_and_says_so_unless_the_cpu_was_asked_for(searched, recwarn, monkeypatch):
    monkeypatch.setattr(
        "modelport.runtime.system.gpu.this_gpu", lambda: modelport.runtime.system.gpu.Gpu(missing="one")
    )
    bundle, source = searched[0] / "out", Tagger().eval()
    assert modelport.load(bundle, device="cpu").artifact == "onnx-fp32" and not recwarn
    with pytest.warns(UserWarning, match="needs one.*Falling back to onnx-fp32"):
        assert_answers(modelport.load(bundle)(**tokens(2, 5)).values(), source, tokens(2, 5))
    with pytest.raises(modelport.InputError, match="--device cuda needs one"):
        modelport.load(bundle, device="cuda")
    with pytest.raises(modelport.InputError, match=r"runs on cuda\. For cpu, choose one of: onnx-fp32"):
        modelport.load(bundle, "pt2", device="cpu")
