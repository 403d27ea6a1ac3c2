"""Which candidates a device gets, and what `--device` rules out."""

from types import SimpleNamespace

import pytest

import modelport
from modelport.backends.torch import plans
from modelport.backends.torch.backend import BACKEND
from modelport.build.api import make_request
from modelport.build.core.request import Request
from modelport.runtime.core.errors import InputError
from modelport.runtime.system import gpu
from tests.backends.torch.device.models import Making, noise
from tests.driving import command, export, write_model

ONE_GPU = gpu.Gpu("a GPU")


def planned(monkeypatch, has_gpu=True, statuses=(), measures=(), masks=(), generates=False, **asked):
    monkeypatch.setattr(plans, "this_gpu", lambda: ONE_GPU if has_gpu else gpu.Gpu())
    situation = SimpleNamespace(
        request=Request(True, 2, **asked),
        entries=[SimpleNamespace(framework="torch", device="cpu")],
        elsewhere=None,
        generates=generates,
        source_measure=1.0,
        status=dict(statuses).get,
        measure=lambda name: dict(measures).get(name, 0.0),
        padding_masks=lambda: dict(masks),
        gpu_library=lambda format: "PyTorch",
    )
    return {plan.name: plan for plan in plans.TorchPlanner(BACKEND, situation).search_plans()}


def on_gpu(found):
    return [name for name, plan in found.items() if plan.on_gpu]


def test_a_gpu_gets_each_precision_in_each_form_and_the_likeliest_first(monkeypatch):
    names = on_gpu(planned(monkeypatch))
    forms = ("-compiled-graphs", "-graphs", "-compiled", "")
    assert names == [f"pt2-{precision}-cuda{form}" for precision in ("fp16", "bf16", "tf32", "fp32") for form in forms]


@pytest.mark.parametrize("why", [{"has_gpu": False}, {"device": "cpu"}, {"generates": True}, {"formats": ("onnx",)}])
def test_there_are_none_for_a_gpu_that_is_missing_or_ruled_out(monkeypatch, why):
    assert not on_gpu(planned(monkeypatch, **why))


@pytest.mark.parametrize(
    ("status", "is_tried"), [("verified", False), (None, False), ("failed", True), ("rejected", True)]
)
def test_a_cpu_compiles_only_what_onnx_cannot_hold(monkeypatch, status, is_tried):
    assert ("pt2-fp32-compiled" in planned(monkeypatch, False, {"onnx-fp32": status})) == is_tried


def test_torchscript_goes_to_the_gpu_where_there_is_no_program(monkeypatch):
    assert "ts-trace-fp16-cuda" in planned(monkeypatch, statuses={"pt2-fp32": "failed"})


def test_lengths_stay_as_they_are_only_once_rounding_them_has_failed_the_gate(monkeypatch):
    masks, name = {"forward": "mask"}, "pt2-fp16-cuda-compiled-graphs"
    found = planned(monkeypatch, masks=masks)
    assert name not in found and found[f"{name}-padded"].options["rounded_lengths"] == masks
    assert name in planned(monkeypatch, masks=masks, statuses={f"{name}-padded": "rejected"})


def test_the_first_that_stands_sets_the_pace_for_the_others(monkeypatch):
    first, second, exact = (f"pt2-{precision}-cuda-compiled-graphs" for precision in ("fp16", "bf16", "fp32"))
    found = planned(monkeypatch, measures={first: 2.0})
    assert found[second].best_case == 2.0 > found[exact].best_case > 0
    assert planned(monkeypatch, measures={first: 2.0}, statuses={first: "rejected"})[second].best_case == 0


@pytest.mark.parametrize(
    ("to", "options", "said"),
    [
        (None, {"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ("openvino", {"device": "cuda"}, "openvino runs only on the CPU"),
        (None, {"device": "cuda", "target": "arm64"}, "--target rules out"),
        ("pt2", {"device": "cpu", "precision": "tf32"}, "--device cpu rules out"),
    ],
)
def test_flags_that_contradict_the_device_are_refused(to, options, said, monkeypatch):
    monkeypatch.setattr(gpu, "this_gpu", lambda: ONE_GPU)
    with pytest.raises(InputError, match=said):
        make_request(to, "latency", options)


def test_without_a_gpu_cuda_is_refused_before_the_model_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    (tmp_path / "model.py").write_text("raise SystemExit('loaded')")
    refused = command("optimize", "model.py", "--device", "cuda", "-o", "out", cwd=tmp_path, status=2)
    assert "--device cuda needs an NVIDIA GPU" in refused.stderr and "loaded" not in refused.stderr


def test_a_model_file_with_a_parameter_of_that_name_still_gets_the_flag(tmp_path):
    write_model(tmp_path / "model.py", "def get_model(device='unset'):\n    raise ValueError(f'given {device}')\n")
    assert (
        "given cpu"
        in command("export", "model.py", "--to", "pt2", "--device", "cpu", "-o", "out", cwd=tmp_path, status=2).stderr
    )


def test_load_never_gives_the_cpu_where_cuda_was_asked_for(tmp_path, monkeypatch):
    export(Making().eval(), [noise(2, 4)], tmp_path / "out", to="ts-trace")
    monkeypatch.setattr(gpu, "this_gpu", lambda: ONE_GPU)
    with pytest.raises(InputError, match=r"no artifact for cuda\. Build it again with --device cuda"):
        modelport.load(tmp_path / "out", device="cuda")
