"""Corrupt good artifacts, and check the gate both ways: it passes what is right, and only that."""

import contextlib
import itertools

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from modelport.build.candidates.steps import Steps
from modelport.build.core.request import Request, SourceRef
from modelport.build.search.routes import find_routes
from modelport.build.sources.live import Live
from modelport.build.verify.sequence import Trial
from modelport.build.workers import artifact_tasks
from modelport.build.workers.run import open_run
from modelport.build.workloads.choose import open_workload
from modelport.runtime.core.gate import Gate
from modelport.runtime.engines.runner import Artifact, open_runner
from modelport.runtime.rpc.worker import InProcess
from tests.driving import in_process

SWAPS = {"Add": "Sub", "Mul": "Div", "Relu": "Abs", "Tanh": "Sigmoid", "Sigmoid": "Tanh", "ReduceMean": "ReduceMax"}


class Subject:
    def __init__(self, run, model, samples):
        self.workload, self.model = open_workload(run, Live(in_process(model), samples), lossy=False), model
        (self.reference,), self.verifier = run.reference.entries, self.workload.verifiers["forward"]
        plainest = find_routes("torch", "onnx", self.reference.code, run.request)[0]
        self.good = Steps(self.workload).follow(plainest, None, "forward").path
        self.path = run.folder / "mutant.onnx"

    def mutated(self, change):
        graph = ir.load(self.good)
        change(graph.graph)
        ir.save(graph, self.path)
        return Artifact("onnxruntime", {"forward": self.path})

    def verify(self, artifact):
        artifact_tasks.open_entry(artifact, "forward", self.reference.signature, 1)
        return self.workload.check_entry(Trial("forward", InProcess()))

    def passes(self, artifact):
        return self.verify(artifact).status == "verified"

    def moves_an_output(self, artifact, calls):
        """By the contract's tolerance, on inputs that the gate has never seen."""
        runner = open_runner(artifact, "forward", self.reference.signature, 1)
        for inputs in calls:
            with torch.no_grad():
                expected = [tensor.numpy() for tensor in self.model(**inputs)]
            try:
                got = runner({name: tensor.numpy() for name, tensor in inputs.items()})
            except Exception:
                return True
            for ours, theirs in zip(got, expected, strict=True):
                if ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-3, 1e-4 * np.abs(theirs).max()):
                    return True
        return False


@contextlib.contextmanager
def subject(model, samples, gate=Gate()):  # noqa: B008
    with open_run(SourceRef(None), Request(search=False, threads=1, gate=gate), lambda _: None) as run:
        yield Subject(run, model.eval(), samples)


def weights(graph):
    return [v for v in graph.initializers.values() if v.dtype == ir.DataType.FLOAT and v.const_value.size > 1]


def change_weight(number, position, amount):
    def change(graph):
        value = weights(graph)[number % len(weights(graph))]
        array = value.const_value.numpy().copy()
        array.flat[position % array.size] += amount
        value.const_value = ir.tensor(array, name=value.name)

    return change


def swap_operator(number):
    def change(graph):
        nodes = [node for node in graph if node.op_type in SWAPS and node.outputs[0].dtype == ir.DataType.FLOAT]
        node = nodes[number % len(nodes)]
        node.op_type = SWAPS[node.op_type]

    return change


def exchange_outputs(graph):
    graph.outputs.append(graph.outputs.pop(0))


def freeze_declared_axis(axis):
    def change(graph):
        shape = list(graph.inputs[0].shape)
        shape[axis] = (1, 7)[axis]
        graph.inputs[0].shape = ir.Shape(shape)

    return change


def freeze_size_inside(graph):
    node = next(node for node in graph if node.op_type == "Shape")
    frozen = np.array([1, 7, 8][: len(node.inputs[0].shape)])
    frozen = frozen[node.attributes.get_int("start", 0) : node.attributes.get_int("end", 3)]
    constant = ir.node("Constant", [], {"value": ir.tensor(frozen)})
    constant.outputs[0].name = "frozen"
    graph.insert_before(node, constant)
    node.outputs[0].replace_all_uses_with(constant.outputs[0])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(60, 8), nn.Conv1d(8, 8, 3, padding=1)
        self.first, self.second = nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, ids):
        hidden = self.conv(self.embed(ids).transpose(1, 2)).relu()
        pooled = hidden.sum(2) / ids.shape[1]
        return self.first(pooled).tanh(), self.second(hidden.mean(2) + pooled)


@pytest.fixture(scope="module")
def tagger():
    torch.manual_seed(0)
    with subject(Tagger(), [{"ids": torch.randint(5, 20, (1, n))} for n in (7, 4, 11)]) as made:
        yield made


def test_the_good_artifact_passes(tagger):
    assert tagger.passes(tagger.mutated(lambda graph: None))


@pytest.mark.parametrize(
    "change",
    [
        exchange_outputs,
        freeze_declared_axis(0),
        freeze_declared_axis(1),
        freeze_size_inside,
        *map(swap_operator, range(5)),
    ],
)
def test_a_changed_structure_is_caught(tagger, change):
    assert not tagger.passes(tagger.mutated(change))


def test_every_changed_weight_that_moves_an_output_is_caught(tagger):
    """Among them are rows of the embedding that no sample uses."""
    torch.manual_seed(1)
    later = [{"ids": torch.randint(0, 60, (b, n))} for b, n in ((40, 1), (8, 5), (4, 30))]
    moved = 0
    for number, position, amount in itertools.product(range(7), (1, 13, 203, 470), (1.0, 0.02)):
        mutant = tagger.mutated(change_weight(number, position, amount))
        if tagger.moves_an_output(mutant, later):
            moved += 1
            assert not tagger.passes(mutant), (number, position, amount)
    assert moved > 40


class Cancelling(nn.Module):
    """Adding 4096 rounds x to 5e-4, which is more than the gate would allow."""

    def forward(self, x):
        return ((x + 4096) - 4096,)


@pytest.mark.parametrize(("gate", "status"), [(Gate(), "verified"), (Gate(rtol=1e-3, atol=1e-5), "rejected")])
def test_the_sources_own_noise_sets_the_limit_and_is_reported_unless_the_user_set_one(gate, status):
    def add_nothing(graph):
        for value in graph.initializers.values():
            value.const_value = ir.tensor(np.float32(0), name=value.name)

    def subtract_more(graph):
        node = next(node for node in graph if node.op_type == "Sub")
        larger = ir.val("larger", const_value=ir.tensor(np.float32(4096.01), name="larger"))
        graph.register_initializer(larger)
        node.replace_input_with(1, larger)

    torch.manual_seed(0)
    with subject(Cancelling(), [{"x": 0.1 * torch.randn(2, 50)}], gate) as made:
        verdict = made.verify(made.mutated(add_nothing))
        assert verdict.status == status
        assert any("rounding noise" in warning for warning in verdict.warnings) == (status == "verified")
        assert not made.passes(made.mutated(subtract_more))


class TiedScores(nn.Module):
    def forward(self, x):
        return (x.relu().topk(6).values.sum(1).clamp(max=50),)


def raise_limit(graph):
    limit = next(node for node in graph if node.op_type == "Clip").inputs[2]
    limit.const_value = ir.tensor(np.float32(1e9), name=limit.name)


def test_a_tie_that_does_not_change_an_output_excuses_nothing():
    """Half of the scores are zero, so every probe has ties; only large values show that the clamp is gone."""
    torch.manual_seed(0)
    with subject(TiedScores(), [{"x": torch.randn(8, 8)}]) as made:
        assert made.passes(made.mutated(lambda graph: None))
        assert not made.passes(made.mutated(raise_limit))


LAYERS = {
    "linear": lambda: nn.Linear(8, 8),
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "norm": lambda: nn.LayerNorm(8),
    "softmax": lambda: nn.Softmax(1),
    "gru": lambda: nn.GRU(8, 8, batch_first=True),
    "conv": lambda: nn.Conv1d(8, 8, 3, padding=1),
}


class Random(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(LAYERS[name]() for name, _ in layers)
        self.skips, self.head = [skip for _, skip in layers], nn.Linear(8, 4)

    def forward(self, x):
        for layer, skip in zip(self.layers, self.skips, strict=True):
            y = layer(x.transpose(1, 2)).transpose(1, 2) if isinstance(layer, nn.Conv1d) else layer(x)
            y = y[0] if isinstance(y, tuple) else y
            x = x + y if skip else y
        return self.head(x), x.mean(1)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    layers=st.lists(st.tuples(st.sampled_from(sorted(LAYERS)), st.booleans()), min_size=1, max_size=5),
    seed=st.integers(0, 1000),
)
def test_on_random_networks_the_gate_passes_the_right_and_rejects_the_wrong(layers, seed):
    torch.manual_seed(seed)
    model, later = Random(layers), [{"x": torch.randn(3, n, 8)} for n in (2, 23)]
    with subject(model, [{"x": torch.randn(1, n, 8)} for n in (5, 9)]) as made:
        good = made.mutated(lambda graph: None)
        assert made.passes(good) and not made.moves_an_output(good, later)
        for change in (change_weight(seed, seed, 0.3), swap_operator(seed), exchange_outputs):
            mutant = made.mutated(change)
            assert not (made.moves_an_output(mutant, later) and made.passes(mutant))
