"""A compiled bundle, from its search to its server. Tests share their packages, since each takes many seconds."""

import json
import random
import shutil
import subprocess
import sys
import urllib.request
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

import modelport
from modelport.backends.torch.device_plans import device_plans
from modelport.backends.torch.plans import TorchPlanner
from modelport.backends.torch.programs import compile as compiling
from modelport.build.core.job import Compilation
from modelport.build.core.plan import exact_plan
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.gate import Gate
from modelport.runtime.engines.torch import pt2
from tests.backends.torch.device.models import DEVICE, ON_DEVICE, Listener, assert_answers, noise, opened, program
from tests.backends.torch.device.test_indices import NESTED, Using
from tests.driving import command, serving
from tests.runtime.tasks.tiny_models import TEXTS, WORDS, bert

pytestmark = pytest.mark.slow
PLAIN = "pt2-fp16" + "-cuda" * (DEVICE == "cuda")


def likeliest_plans(planner):
    """The first of a GPU's candidates, whichever the device."""
    return [exact_plan("pt2", rank=0), next(device_plans(planner.situation, DEVICE))]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("compiled"), random.Random(0)
    bert(folder / "source", transformers.BertForSequenceClassification, ["bad", "good"])
    lines = (" ".join(draw.choices(WORDS, k=draw.randint(3, 20))) for _ in range(300))
    (folder / "texts.txt").write_text("\n".join(lines))
    options = {"to": "pt2", "precision": "fp16", "device": DEVICE, "thorough": True, "threads": 1, "budget": 600}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TorchPlanner, "search_plans", likeliest_plans)
        report = modelport.optimize(folder / "source", folder / "texts.txt", folder / "out", **options)
    return folder, report


def assert_classifies(predict, folder):
    pipeline = transformers.pipeline("text-classification", str(folder / "source"), device="cpu")
    for got, wanted in zip(predict(TEXTS), pipeline(TEXTS), strict=True):
        assert got["label"] == wanted["label"] and got["score"] == pytest.approx(wanted["score"], abs=0.01)


def load_quietly(bundle, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning)
        return modelport.load(bundle, **options)


def test_each_stage_is_verified_and_the_bundle_holds_no_machine_code(built):
    folder, report = built
    statuses = {each.name: each.status for each in report.candidates}
    for name in (PLAIN, f"{PLAIN}-compiled", f"{PLAIN}-compiled-graphs-padded"):
        assert statuses[name] == "verified"
    assert "-compiled" in report.chosen and report.source.device == DEVICE
    files = [path for path in (folder / "out").rglob("*") if path.is_file()]
    members = [zipfile.ZipFile(path) for path in files if path.suffix == ".pt2"]
    contents = [path.read_bytes() for path in files] + [each.read(name) for each in members for name in each.namelist()]
    assert len(members) == 2 and not any(each.startswith(b"\x7fELF") for each in contents)


def test_it_predicts_from_its_package_without_reading_the_program(built):
    code = "import sys, modelport; modelport.load(sys.argv[1]).predict('bad'); print('torch._dynamo' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, built[0] / "out"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False\n", "")
    assert_classifies(load_quietly(built[0] / "out", device=DEVICE).predict, built[0])


def test_it_is_served(built):
    pytest.importorskip("uvicorn")
    with serving(built[0] / "out", "--device", DEVICE) as server:

        def predict(texts):
            body = json.dumps({"inputs": texts}).encode()
            with urllib.request.urlopen(f"http://{server.address}/predict", body) as reply:
                return json.load(reply)["outputs"]

        assert_classifies(predict, built[0])


def test_tensors_stay_on_the_device_and_a_bad_id_is_named(built):
    model, ids = load_quietly(built[0] / "out"), torch.randint(5, 20, (9, 3), device=DEVICE).T
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    with pytest.raises(modelport.InputError, match='"input_ids" holds 1000'):
        model.on_device(**inputs | {"input_ids": ids * 0 + 1000})
    logits = (model.on_device if DEVICE == "cpu" else model)(**inputs)["logits"]
    wanted = model(**{name: each.cpu().numpy().copy() for name, each in inputs.items()})["logits"]
    assert logits.device == ids.device
    np.testing.assert_allclose(logits.cpu(), wanted, atol=1e-3)


def test_on_a_new_machine_it_runs_as_it_is_until_tune_has_compiled_it(built, tmp_path, monkeypatch):
    bundle = shutil.copytree(built[0] / "out", tmp_path / "out")
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.warns(UserWarning, match=r"runs as it is\. Run modelport tune.* \d+\.\d× as fast"):
        assert_classifies(modelport.load(bundle).predict, built[0])
    tuned = json.loads(command("tune", bundle, "--budget", 0.3, "--json").stdout)
    assert not tuned["warnings"] and {each["status"] for each in tuned["artifacts"]} == {"verified"}
    assert_classifies(load_quietly(bundle, artifact=built[1].chosen).predict, built[0])
    (library,) = (tmp_path / "cache").rglob("*.so")
    library.unlink()  # It is mapped, so it must not be written in place.
    library.write_bytes(b"cut short")
    with pytest.warns(UserWarning, match="does not load .*damaged"):
        assert_classifies(modelport.load(bundle, built[1].chosen).predict, built[0])


def compile_program(job):
    compiling.run(Compilation(job.target, job.signature, "fp32", ON_DEVICE, job.examples, Gate(), 2))


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    job = program(model := Listener(), noise(2, 4, 7), {2: "batch", 7: "length"}, tmp_path_factory.mktemp("listener"))
    compile_program(job)
    return model, job


@pytest.mark.parametrize("graphs", [False, True])
def test_a_recurrent_package_takes_any_length_and_any_strides(listener, graphs, monkeypatch):
    monkeypatch.delattr(pt2, "open_uncompiled")
    model, run = listener[0], opened(listener[1], compiled=True, graphs=graphs)
    for rows, length in [(1, 1), (1, 50), (6, 3), (6, 3)]:
        inputs = noise(rows, 4, length)
        assert_answers(run({"x": np.asfortranarray(inputs["x"])}), model, inputs)
        strided = torch.tensor(inputs["x"], device=DEVICE).repeat_interleave(2, -1)[..., 1::2]
        assert_answers([each.cpu().numpy() for each in run.run_tensors({"x": strided})], model, inputs)
    assert not graphs or len(run.graphs) == 3


@pytest.mark.parametrize("name", ["branch in a body", "condition"])
def test_a_package_refuses_an_index_in_a_branch_or_a_loop(name, tmp_path, monkeypatch):
    model, table = Using(NESTED[name]), noise(5, 7)
    compile_program(job := program(model, good := table | {"i": np.array([2, 1, 4])}, {}, tmp_path))
    monkeypatch.delattr(pt2, "open_uncompiled")
    run = opened(job, compiled=True)
    with pytest.raises(IndexError, match="outside its table"):
        run(table | {"i": np.array([1, 2, 5])})
    assert_answers(run(good), model, good)


def test_several_threads_call_one_package(listener):
    run, calls = opened(listener[1], compiled=True), [noise(2, 4, 30, seed=seed) for seed in range(40)]
    with ThreadPoolExecutor(4) as threads:
        for inputs, outputs in zip(calls, threads.map(run, calls), strict=True):
            assert_answers(outputs, listener[0], inputs)


def test_a_dense_tensor_on_the_device_is_not_copied(listener, monkeypatch):
    run, seen = opened(listener[1], compiled=True), []
    function = run._function

    def watched(inputs):
        seen.extend([*inputs, *function(inputs)])
        return seen[1:]

    monkeypatch.setattr(run, "_function", watched)
    given = torch.randn(3, 4, 5, device=DEVICE)
    (output,) = run.run_tensors({"x": given})
    assert [each.data_ptr() for each in seen[:2]] == [given.data_ptr(), output.data_ptr()]


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x.sum(0)


def sabotaged(monkeypatch, change):
    """The compiler gets a module whose input has gone through `change`."""
    own = torch._inductor.aot_compile

    def aot_compile(module, *args, **kwargs):
        (given,) = module.graph.find_nodes(op="placeholder")
        with module.graph.inserting_after(given):
            changed = module.graph.call_function(change, (given,))
        given.replace_all_uses_with(changed, lambda user: user is not changed)
        module.recompile()
        return own(module, *args, **kwargs)

    monkeypatch.setattr(torch._inductor, "aot_compile", aot_compile)


def only_three_rows(x):
    return x * (torch.arange(x.shape[0], device=x.device) < 3)[:, None]


def frozen_at_three_rows(x):
    return x.reshape(int(x.shape[0]), 4)


def test_a_package_that_is_wrong_at_another_size_never_enters_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path / "cache"))
    job = program(Doubling(), noise(3, 4), {3: "batch"}, tmp_path)
    sabotaged(monkeypatch, only_three_rows)
    with pytest.raises(StepError, match=r"differs from the program: .* wrong at x\[9, 4\]"):
        compile_program(job)
    assert not list((tmp_path / "cache").rglob("*.so"))


def test_sizes_that_the_compiler_ruled_out_go_to_the_program(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path / "cache"))
    job = program(model := Doubling(), noise(3, 4), {3: "batch"}, tmp_path)
    sabotaged(monkeypatch, frozen_at_three_rows)
    compile_program(job)
    (description,) = (tmp_path / "cache").rglob("package.json")
    assert "shapes[0][0] == 3" in json.loads(description.read_text())["conditions"]
    run = opened(job, compiled=True)
    for rows in (3, 1, 8, 0):
        assert_answers(run(noise(rows, 4)), model, noise(rows, 4))
