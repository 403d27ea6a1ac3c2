"""What the source model is asked, and when: never by the clock, and not again while nothing has changed."""

import importlib
import time

import numpy as np
import pytest
import torch
from torch import nn

import modelport
from modelport.build.sources.reachable import hash_reachable
from tests.backends.onnx.graphs import Graph, noise
from tests.driving import export, randn, write_model

pytestmark = pytest.mark.slow

COUNTING = """
    import os, pathlib
    import limits
    class Net(nn.Linear):
        def forward(self, x):
            with open(pathlib.Path(__file__).with_name("calls"), "a") as log:
                log.write("x")
            return limits.clamp(super().forward(x))
    def get_model():
        return Net(256, 256).eval()
    def get_samples():
        return [torch.randn(2, 256) for _ in range(300)]
"""
CLAMP = "def clamp(x):\n    return x.clamp(max={})"


def test_a_new_gate_or_budget_takes_the_probes_and_answers_from_the_cache_and_new_code_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELPORT_CACHE_SAMPLES", "1")
    path, log = write_model(tmp_path / "counting.py", COUNTING), tmp_path / "calls"
    (tmp_path / "limits.py").write_text(CLAMP.format(50))

    def run(**options):
        log.write_text("")
        said = []
        with pytest.raises(modelport.VerificationError) as raised:  # So that the source is not timed.
            modelport.export(path, None, tmp_path / "out", precision="fp16", progress=said.append, **options)
        return log.stat().st_size, raised.value.report, any("from the cache" in line for line in said)

    calls, report, is_cached = run(min_snr=150, budget=5)
    assert calls > 200 and not is_cached
    calls, again, is_cached = run(min_snr=140, rtol=1e-2, budget=9)
    assert calls < 30 and is_cached  # Each run still holds its copies to the model itself.
    assert again.entries == report.entries
    (tmp_path / "limits.py").write_text(CLAMP.format(5000))
    calls, _, is_cached = run(min_snr=140, budget=9)
    assert calls > 200 and not is_cached


class Slow(nn.Module):
    """As if the machine were busy."""

    def __init__(self, pause):
        super().__init__()
        self.layer, self.pause = nn.Linear(8, 8), pause

    def forward(self, x):
        time.sleep(self.pause)
        return self.layer(x)


def test_a_busy_machine_checks_just_what_an_idle_one_does(tmp_path):
    samples = randn(*[(1, 8)] * 9)
    idle, busy = (export(Slow(pause).eval(), samples, tmp_path / str(pause)).entries[0] for pause in (0, 0.025))
    assert (busy.probes, busy.signature, busy.samples) == (idle.probes, idle.signature, idle.samples)
    assert idle.probes > 40


def test_the_holdout_is_run_only_for_a_lossy_candidate(tmp_path):
    model, samples = nn.Linear(8, 8).eval(), randn(*[(1, 8)] * 300, name="input")
    exact, lossy = (export(model, samples, tmp_path / each, precision=each) for each in ("fp32", "fp16"))
    assert list(exact.phases) == ["loading", "probing", "building", "timing", "verifying", "writing"]
    assert "hold-out" in lossy.phases
    assert [sum(each.entries[0].samples.values()) for each in (exact, lossy)] == [100, 300]
    assert sum(lossy.phases.values()) == pytest.approx(lossy.seconds, abs=0.1 * lossy.seconds + 0.5)


def test_a_value_that_sets_the_outputs_size_is_not_scaled_without_bound(tmp_path):
    """A voice takes its speed as an input. At a thousand times the length, this would need 16 GB."""
    text = """(float[1] length) => (float[n, n] y) {
        scaled = Mul(length, unit)  size = Abs(scaled)  rounded = Cast<to = 7>(size)
        shape = Concat<axis = 0>(rounded, rounded)  y = Expand(length, shape) }"""
    graph = Graph.parse(tmp_path, text, unit=64.0)
    report = modelport.export(graph.path, [{"length": 1 + 0 * noise(1)}], tmp_path / "out", budget=1)
    assert report.candidates[0].status == "verified" and report.entries[0].probes > 5


LIMIT = {"top": 1}


class Reaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.options = {"sizes": [1, 2], "table": np.arange(4)}
        self.finish = (lambda scale: lambda x: scale[0] * x)([2])

    def forward(self, x):
        import os

        return self.finish(x).clamp(max=LIMIT["top"]) * int(os.environ.get("REACHING_GAIN", 1))


CHANGES = {
    "a list": lambda model, patch: model.options["sizes"].append(3),
    "an array": lambda model, patch: model.options["table"].fill(0),
    "a closure": lambda model, patch: model.finish.__closure__[0].cell_contents.append(1),
    "a global": lambda model, patch: patch.setitem(LIMIT, "top", 2),
    "a variable": lambda model, patch: patch.setenv("REACHING_GAIN", "2"),
    "a method": lambda model, patch: patch.setattr(Reaching, "forward", lambda self, x: x),
    "a hook": lambda model, patch: model.register_forward_hook(lambda *_: torch.zeros(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_the_models_code_can_reach_outdates_its_probes(change, monkeypatch):
    model = Reaching()
    before = hash_reachable(model)
    assert before is not None and before == hash_reachable(Reaching())
    CHANGES[change](model, monkeypatch)
    assert hash_reachable(model) not in (before, None)


def test_another_installed_function_or_version_outdates_the_probes(tmp_path, monkeypatch):
    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)
    hashes, model = set(), Reaching()
    for name, limit in (("clamping", 1), ("limiting", 1), ("limiting", 10)):
        (site / f"{name}.py").write_text(f"LIMIT = {limit}\ndef finish(x):\n    return x.clamp(max=LIMIT)\n")
        importlib.invalidate_caches()
        model.finish = importlib.reload(importlib.import_module(name)).finish
        hashes.add(hash_reachable(model))
    assert len(hashes - {None}) == 3
