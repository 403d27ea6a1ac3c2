"""What is planned, and the bytes of exact artifacts. A change that is meant to alter neither must leave these alone.

After a change that is meant to, run this file with MODELPORT_REPIN=1 and read the difference in pinned.json.
"""

import hashlib
import itertools
import json
import os
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest
import torch
from torch import nn

import modelport
from modelport.build.core.request import Request
from modelport.build.core.table import Format, backends, records
from modelport.build.reference.code import Code
from modelport.build.search.routes import find_routes, planner_of
from modelport.runtime.system.gpu import Gpu
from tests.backends.huggingface.families import save_chat_model, save_whisper
from tests.driving import ROOT, export
from tests.tiny_onnx import convolutional, weight

PINNED = Path(__file__).with_name("pinned.json")
FRAMEWORKS = ("torch", "tensorflow", "onnx-file", "paddle-layer", "paddle-file")


def assert_pinned(name, value):
    pinned = json.loads(PINNED.read_text()) if PINNED.exists() else {}
    if os.environ.get("MODELPORT_REPIN"):
        pinned[name] = value
        PINNED.write_text(json.dumps(pinned, indent=1, sort_keys=True) + "\n")
    assert value == pinned[name]


def routes(format, framework):
    return find_routes(framework, format, Code(), Request(True, 2))


def spelt(route):
    words = []
    for move in route:
        options = [f"{key}={value}" for key, value in sorted(move.options.items()) if value]
        words.append(" ".join([move.step, *options]))
    return " > ".join(words)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_routes_from(framework):
    found = {format: [spelt(route) for route in routes(format, framework)] for format in records(Format)}
    assert_pinned(f"routes from {framework}", {format: each for format, each in found.items() if each})


@pytest.mark.parametrize("objective", ["latency", "throughput", "size"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_candidates_for(framework, objective, monkeypatch):
    monkeypatch.setattr("modelport.backends.tensorrt.plans.this_gpu", Gpu)
    monkeypatch.setattr("modelport.backends.torch.plans.this_gpu", Gpu)
    found = {}
    for is_convolutional, has_bf16 in itertools.product((False, True), repeat=2):
        known = SimpleNamespace(
            request=Request(True, 2, objective=objective),
            cpu=SimpleNamespace(has_bf16=has_bf16, saturates_int8=False),
            elsewhere=None,
            is_convolutional=is_convolutional,
            is_language_model=False,
            generates=False,
            entries=[SimpleNamespace(framework=framework, device="cpu")],
            has_kv_cache=False,
            source_measure=1.0,
            status=lambda name: None if name == "openvino-bf16" else "rejected",
            measure=lambda name: 0.0,
            draft_measure=lambda name: 0.0,
            draft_snr_db=lambda name: None,
            int8_share=lambda name: 1.0,
            operator_shares=lambda name: {"MatMul": 0.6, "Add": 0.4},
        )
        planned = [plan for each in backends() for plan in planner_of(each)(each, known).search_plans()]
        names = [plan.name for plan in planned if routes(plan.format, framework)]
        situation = ("convolutions" if is_convolutional else "products") + ", bf16" * has_bf16
        found[situation] = " ".join(sorted(names))
    assert_pinned(f"candidates for {framework}, {objective}", found)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(20, 16), nn.LayerNorm(16)
        self.project, self.head = nn.Linear(16, 48), nn.Linear(16, 3)
        for seed, parameter in enumerate(self.parameters()):
            parameter.data = torch.from_numpy(weight(*parameter.shape, seed=seed))

    def forward(self, ids):
        query, key, value = self.project(self.norm(self.embed(ids))).chunk(3, -1)
        mixed = (query @ key.transpose(1, 2) / 4).softmax(-1) @ value
        return {"logits": self.head(nn.functional.gelu(mixed))[:, 0]}


def hashes(bundle):
    files = [path for path in sorted(bundle.glob("*-fp32/*")) if path.suffix in (".onnx", ".bin")]
    return {str(path.relative_to(bundle)): hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in files}


def test_the_bytes_from_a_module(tmp_path):
    samples = [{"ids": torch.arange(length)[None]} for length in (5, 9)]
    export(Attending().eval(), samples, tmp_path / "out", to="onnx,openvino")
    assert_pinned("bytes from a module", hashes(tmp_path / "out"))


def test_the_bytes_from_an_onnx_file(tmp_path):
    onnx.save(convolutional(), tmp_path / "model.onnx")
    modelport.export(tmp_path / "model.onnx", None, tmp_path / "out", to="onnx,openvino", budget=1)
    assert_pinned("bytes from an ONNX file", hashes(tmp_path / "out"))


def source_of(workload, folder):
    """The source, and the options that it needs."""
    if workload == "stream":
        return ROOT / "examples/streaming_denoiser.py", {"params": {"chunks": 60}}
    if workload == "parts":
        return ROOT / "examples/two_parts.py", {"entry": ["encoder", "decoder"]}
    save = save_chat_model if workload == "language model" else save_whisper
    save(folder / "model")
    return folder / "model", {}


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["stream", "parts", "language model", "encoder and decoder"])
def test_the_checks_and_the_bundle_of(workload, tmp_path):
    source, options = source_of(workload, tmp_path)
    report = modelport.export(source, None, tmp_path / "out", to="onnx", budget=1, embed_holdout=True, **options)
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    (candidate,) = report.candidates
    found = {
        "checks": {entry.name: entry.probes for entry in report.entries},
        "outputs": [output.name for output in candidate.fidelity],
        "streams": [[stream.entry, stream.chunks] for stream in candidate.streams],
        "options": candidate.options,
        "is timed by the token": candidate.tokens_per_second is not None,
        "files": [name for name in sorted(manifest["files"]) if not name.startswith("holdout/")],
    }
    assert_pinned(f"bundle of {workload}", json.loads(json.dumps(found)))
