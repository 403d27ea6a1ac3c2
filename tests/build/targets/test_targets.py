"""`--target`, in the real emulators and the real browser."""

import json
import tempfile

import numpy as np
import onnx
import psutil
import pytest
from onnx import numpy_helper

import modelport
from modelport.build.core.request import Request, SourceRef
from modelport.build.targets.platforms import emulator_for, find_platform, open_runner_on
from modelport.build.targets.replay import replay_on
from modelport.build.workers.run import open_run
from modelport.runtime.bundle.manifest import Golden, read_manifest
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.core.errors import InputError, VerificationError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Case, write_case
from modelport.runtime.engines.runner import Artifact
from modelport.runtime.system.cpu import Cpu, this_cpu
from tests.build.deploy.served_bundle import parse, write_bundle
from tests.build.targets.served_elsewhere import WIDTH, reach, samples, two_layers
from tests.driving import ROOT, command

QUICK = {"threads": 1, "budget": 8, "dynamic": "x:0=1..32"}


@pytest.mark.parametrize("platform", ["x86-avx2", "web"])
def test_fp32_and_int8_pass_the_gate_there(platform, tmp_path, monkeypatch):
    there, steps = reach(platform, monkeypatch), []
    source, options = two_layers(tmp_path / "m.onnx"), {"target": platform, "progress": steps.append, **QUICK}
    report = modelport.export(source, samples(), tmp_path / "out", precision="fp32,int8", **options)
    for record in read_manifest(tmp_path / "out").artifacts:
        assert (record.status, record.verified_on) == ("verified", (this_cpu(), there))
        assert f"Verifying {record.name} on {platform}" in steps
    assert [each.precision for each in report.candidates if each.path] == ["fp32", "int8"]
    assert (report.target, report.stand_in) == (platform, there)
    assert f"Every time is this machine's, and none was measured on {platform}." in "".join(report.warnings)


def test_a_search_for_arm_keeps_int8_with_the_kernels_and_an_exact_fallback(tmp_path, monkeypatch):
    there = reach("arm64", monkeypatch)
    if lacking := emulator_for("arm64").why_no_kernels():
        pytest.skip(lacking)
    source = two_layers(tmp_path / "m.onnx")
    report = modelport.optimize(
        source, samples(), tmp_path / "out", target="ARM64", precision="int8", **QUICK | {"budget": 60}
    )
    manifest = read_manifest(tmp_path / "out")
    assert {"onnx-int8-kernels", manifest.fallback} <= {each.name for each in manifest.artifacts}
    assert all(each.status == "verified" and there in each.verified_on for each in manifest.artifacts)
    assert {each.format for each in report.candidates} == {"onnx"} and report.phases["emulating"] > 0
    flags = "--target", "arm64", "--artifact", "onnx-int8-kernels", "--json"
    replayed = json.loads(command("verify", tmp_path / "out", *flags).stdout)
    assert (replayed["cpu"], replayed["artifacts"][0]["status"]) == (str(there), "verified")


def test_parts_are_chained_there_too(tmp_path, monkeypatch):
    reach("web", monkeypatch)
    steps, options = [], {"entry": "encoder,decoder", "target": "web", "budget": 1}
    modelport.export(ROOT / "examples/two_parts.py", None, tmp_path / "out", progress=steps.append, **options)
    assert steps.count("Verifying onnx-fp32 on web") == 3


def integer_product(top):
    """Bytes times weights that reach `top`, and the true sums."""
    rng = np.random.default_rng(0)
    weights, rows = rng.integers(-top, top + 1, (WIDTH, 64), np.int8), rng.integers(0, 256, (8, WIDTH), np.uint8)
    model = parse(
        f"(uint8[batch, {WIDTH}] x) => (float[batch, 64] y) {{ s = MatMulInteger(x, w) y = Cast<to = 1>(s) }}"
    )
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return model, Case({"x": rows}, {"y": (rows.astype(np.int64) @ weights).astype(np.float32)})


def test_int8_of_full_range_is_caught_on_avx2_and_seven_bits_pass(tmp_path, monkeypatch):
    reach("x86-avx2", monkeypatch)

    def replay(top):
        model, case = integer_product(top)
        (folder := tmp_path / str(top)).mkdir()
        write_case(folder / "golden.npz", case)
        noise = {"y": 0.01 * float(case.outputs["y"].std())}  # As if it were 40 dB from its source.
        write_bundle(folder, model, precision="int8", golden=(Golden("forward", "golden.npz", noise),))
        replay_on(find_platform("x86-avx2"), open_bundle(folder), read_manifest(folder).artifacts[0])

    replay(63)
    with pytest.raises(VerificationError, match=r'wrong on x86-avx2: output "y" differs .* dB SNR'):
        replay(127)


def test_what_is_right_here_and_wrong_there_is_not_written(tmp_path, monkeypatch):
    """Of the two machines, one saturates."""
    platform = "arm64" if this_cpu().saturates_int8 else "x86-avx2"
    reach(platform, monkeypatch)
    model, case = integer_product(127)
    onnx.save(model, tmp_path / "m.onnx")
    with pytest.raises(VerificationError, match=f'onnx-fp32 rejected: on {platform}, output "y" is wrong'):
        modelport.export(tmp_path / "m.onnx", [case.inputs], tmp_path / "out", target=platform, budget=1)
    assert not (tmp_path / "out").exists()


def test_on_a_cpu_with_vnni_int8_for_avx2_is_built_not_to_saturate(monkeypatch):
    reach("x86-avx2", monkeypatch)
    monkeypatch.setattr("modelport.build.workers.run.this_cpu", lambda: Cpu("newer", "x86_64", ("avx2", "avx_vnni")))
    for platform, saturates in ((None, False), ("x86-avx2", True)):
        with open_run(SourceRef("m.onnx"), Request(True, 1, platform=platform), print) as run:
            assert run.saturates_int8 is saturates


def test_what_the_browser_lacks_is_named(tmp_path, monkeypatch):
    reach("web", monkeypatch)
    onnx.save(parse("(float[n, 4] x) => (seq(float[1, 4]) y) { y = SplitToSequence(x) }"), tmp_path / "m.onnx")
    with pytest.raises(VerificationError, match=r"onnx-fp32 failed: on web, .*(non-tensor|SplitToSequence)"):
        modelport.export(tmp_path / "m.onnx", None, tmp_path / "out", target="web", budget=1)


def test_the_browser_takes_every_kind_of_tensor_and_leaves_nothing_behind(tmp_path, monkeypatch):
    reach("web", monkeypatch)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    kinds = {"bool": bool, "int64": np.int64, "uint8": np.uint8, "float16": np.float16, "double": float, "string": str}
    ports = [", ".join(f"{kind}[n] {prefix}{kind}" for kind in kinds) for prefix in "xy"]
    nodes = " ".join(f"y{kind} = Identity(x{kind})" for kind in kinds)
    onnx.save(parse(f"({ports[0]}) => ({ports[1]}) {{ {nodes} }}"), path := tmp_path / "m.onnx")
    runner = open_runner_on("web", Artifact("onnxruntime", {"f": path}), "f", Signature((), (), {}), 1)
    for values in ([1, 0, 3], []):
        inputs = {f"x{kind}": np.array(values, np.int64).astype(dtype) for kind, dtype in kinds.items()}
        for got, given in zip(runner(inputs), inputs.values(), strict=True):
            assert (got.dtype.kind, got.tolist()) == (given.dtype.kind, given.tolist())
    started = [each for each in psutil.Process().children(recursive=True) if "chrom" in each.name()]
    del runner
    alive = psutil.wait_procs(started, 2)[1]
    assert started and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "riscv"}, "Choose from arm64, x86-avx2, web"),
        ({"target": "web", "to": "openvino"}, "web cannot verify openvino. Use --to onnx"),
        ({"target": "web"}, "Run: modelport env web"),
        ({"target": "arm64"}, "Run: modelport env arm64"),
    ],
)
def test_a_target_that_cannot_be_met_is_refused_before_the_model_is_read(options, words, tmp_path, monkeypatch):
    monkeypatch.setattr(emulator_for("arm64"), "is_this_machine", lambda: False)
    for variable in ("MODELPORT_WEB", "MODELPORT_ARM64"):
        monkeypatch.setenv(variable, str(tmp_path / "nothing"))
    (tmp_path / "m.onnx").write_text("not a model")
    with pytest.raises(InputError, match=words):
        modelport.export(tmp_path / "m.onnx", None, tmp_path / "out", **options)
