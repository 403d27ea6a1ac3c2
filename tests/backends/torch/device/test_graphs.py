"""Graphs for each shape. On the CPU a replay calls the program again, between the same buffers."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Axis
from modelport.runtime.engines.torch import graphs
from modelport.runtime.engines.torch.device import allowing_tf32, open_device
from modelport.runtime.engines.torch.lengths import rounded_up
from tests.backends.torch.device.models import DEVICE, Tagger, assert_answers, needs_gpu, noise, opened, program, tokens

PADDED = {"graphs": True, "rounded_lengths": {"forward": "mask"}}


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    model = Tagger()
    job = program(model, tokens(3, 7), {3: "batch", 7: "length"}, tmp_path_factory.mktemp("tagger"))
    axes = job.signature.axes | {"length": Axis(1, 40)}
    return model, dataclasses.replace(job, signature=dataclasses.replace(job.signature, axes=axes))


@pytest.mark.parametrize("options", [{"graphs": True}, PADDED], ids=["as they are", "rounded up"])
def test_calls_of_drawn_shapes_are_right_and_keep_their_answers(tagger, options):
    model, run, random = tagger[0], opened(tagger[1], **options), np.random.default_rng(0)
    calls = [tokens(random.integers(1, 3), random.integers(1, 41), seed) for seed in range(120)]
    with ThreadPoolExecutor(3) as threads:
        for inputs, outputs in zip(calls, list(threads.map(run, calls)), strict=True):
            assert_answers(outputs, model, inputs)
    shapes = {inputs["ids"].shape for inputs in calls}
    assert len(run.graphs) == (6 if options is PADDED else min(len(shapes), graphs.MOST_GRAPHS))


def test_a_row_that_begins_with_padding_keeps_its_length(tagger):
    model, run, inputs = tagger[0], opened(tagger[1], **PADDED), tokens(2, 5)
    inputs["mask"][1] = 0  # Its answer is the mean over all positions, so more of them would change it.
    for _ in range(2):
        assert_answers(run(inputs), model, inputs)


def test_lengths_grow_by_little_and_fall_into_few_sizes():
    assert len({rounded_up(length) for length in range(1, 513)}) == 16
    assert all(length <= rounded_up(length) < max(length + 16, 1.25 * length) for length in range(1, 5000))


def test_a_full_table_takes_only_a_shape_that_recurs(tagger, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    model, run = tagger[0], opened(tagger[1], graphs=True)

    def lengths_after(*lengths):
        for seed, length in enumerate(lengths):
            assert_answers(run(tokens(1, length, seed)), model, tokens(1, length, seed))
        return [shapes[0][1] for shapes in run.graphs._graphs]

    assert lengths_after(4, 5, 4, *[6] * (graphs.CALLS_TO_REPLACE - 1)) == [5, 4]
    assert lengths_after(6, 6, 5) == [4, 6]


def test_tensors_on_the_device_outlast_the_next_replay(tagger):
    model, run = tagger[0], opened(tagger[1], **PADDED)
    calls = [tokens(2, 9, seed) for seed in range(3)]
    with torch.inference_mode():
        run(calls[0])
    given = [{name: torch.tensor(array, device=DEVICE) for name, array in each.items()} for each in calls]
    with torch.autocast(DEVICE, torch.bfloat16):
        results = list(map(run.run_tensors, given))
    for inputs, outputs in zip(calls, results, strict=True):
        assert {each.device.type for each in outputs} == {DEVICE}
        assert_answers([each.cpu().numpy() for each in outputs], model, inputs)


@pytest.mark.parametrize("bad", [50, -1, 2**40])
def test_a_bad_id_raises_and_the_next_call_is_right(tagger, bad):
    model, run, inputs = tagger[0], opened(tagger[1], graphs=True), tokens(2, 6)
    for _ in range(2):  # Before its shape has a graph, and after.
        with pytest.raises(IndexError, match="outside its table"):
            run(inputs | {"ids": np.where(np.arange(6) == 2, bad, inputs["ids"])})
        assert_answers(run(inputs), model, inputs)


def test_inputs_that_do_not_fit_never_reach_the_device(tagger):
    run, inputs = opened(tagger[1], graphs=True), tokens(2, 6)
    for mask, said in [
        (inputs["mask"][:, :5], "must agree"),
        (np.int32(inputs["mask"]), "dtype"),
        (np.ones(6, int), "rank"),
    ]:
        with pytest.raises(InputError, match=said):
            run(inputs | {"mask": mask})
    assert not len(run.graphs)


class Selecting(nn.Module):
    def forward(self, x):
        return x[x > 0].sum()[None] + x


def test_a_model_whose_sizes_depend_on_values_runs_without_graphs(tmp_path):
    run = opened(program(model := Selecting(), noise(3, 4), {3: "batch"}, tmp_path), graphs=True)
    assert run.graphs is None
    for seed in range(2):
        assert_answers(run(noise(3, 4, seed=seed)), model, noise(3, 4, seed=seed))


@pytest.mark.parametrize("fault", ["raises", "is stale"])
def test_a_capture_that_goes_wrong_costs_only_the_graphs(tagger, fault, monkeypatch):
    def capture(self, function, inputs):
        if fault == "raises":
            raise RuntimeError("operation not permitted when stream is capturing")
        return lambda: None, [torch.zeros_like(each) for each in function(inputs)]

    monkeypatch.setattr(type(open_device(DEVICE)), "capture", capture)
    model, run = tagger[0], opened(tagger[1], **PADDED)
    with pytest.warns(UserWarning, match="without new CUDA graphs") as warned:
        for seed in range(3):
            assert_answers(run(tokens(2, 6, seed)), model, tokens(2, 6, seed))
    assert len(warned) == 1 and not len(run.graphs)


def switches():
    backends = torch.backends
    return [each.fp32_precision for each in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)]


@pytest.mark.parametrize("way", ["default", "older", "newer"])
@pytest.mark.parametrize("is_allowed", [False, True])
def test_tf32_is_switched_and_put_back_however_the_caller_set_it(way, is_allowed):
    with allowing_tf32(False) if way != "default" else torch.no_grad():
        if way == "older":
            torch.set_float32_matmul_precision("high")
        elif way == "newer":
            torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "tf32"
        before = switches()
        with allowing_tf32(is_allowed):
            assert switches() == ["tf32" if is_allowed else "ieee"] * 3
            assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == is_allowed
        assert switches() == before
        assert way != "older" or torch.get_float32_matmul_precision() == "high"


@needs_gpu
def test_fp32_is_closer_than_tf32_can_be(tmp_path):
    model, inputs = nn.Sequential(nn.Conv1d(256, 256, 3), nn.Linear(254, 256)), {"input": noise(3, 256, 256)["x"]}
    job = program(model, inputs, {3: "batch"}, tmp_path)
    assert_answers(opened(job)(inputs), model, inputs, 2e-5)
    with pytest.raises(AssertionError):
        assert_answers(opened(job, tf32=True)(inputs), model, inputs, 2e-5)
