"""The gate for generation, on artifacts with faults that a call without a cache would never show."""

import dataclasses

import numpy as np
import pytest

from modelport.backends.huggingface.reference_generator import PretrainedGenerator
from modelport.build.core.report import Candidate
from modelport.build.reference.continuations import ContinuationWriter
from modelport.build.reference.reference import Reference
from modelport.build.reference.store import Kept
from modelport.build.report import wording
from modelport.build.verify.generation import check_exact_generation, check_lossy_generation
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Case, read_case, write_case
from modelport.runtime.engines.runner import kv_cache_of
from modelport.runtime.generation.generator import DecoderEntry, TokenGenerator
from tests.backends.huggingface.families import VOCABULARY, constants_of, language_model
from tests.backends.huggingface.test_families import SIGNATURE, exported, opened


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    """A model, its runtime's cache, and the continuations of both gates. Of its samples, the last are copies."""
    folder, model = (
        tmp_path_factory.mktemp("gate"),
        language_model("mistral", max_position_embeddings=700, sliding_window=60),
    )
    samples = []
    for number, ids in enumerate(np.random.default_rng(0).integers(3, VOCABULARY, (8, 1, 30))[[*range(8), 0, 1]]):
        write_case(folder / f"sample-{number}.npz", Case({"input_ids": ids}))
        samples.append(Kept("sample", folder / f"sample-{number}.npz", {}))
    entry = type("Entry", (), {"name": "forward", "signature": SIGNATURE, "samples": samples, "size_bytes": 1e12})
    writer = ContinuationWriter(
        PretrainedGenerator(model, None), Reference("tiny", (entry,), constants_of(model), (), {}), True, folder
    )
    return (
        model,
        kv_cache_of(opened(model, exported(model, folder))[0]),
        writer.for_exact_gate(),
        writer.for_lossy_gate(),
    )


def with_fault(subject, change_inputs=dict, change_scores=lambda scores, inputs: scores, reorders=True):
    model, start, *_ = subject

    class Faulty:
        def __init__(self, fixed, rows):
            self._run = start(fixed, rows)
            self.reorder = self._run.reorder if reorders else lambda rows: None

        def __call__(self, inputs, count, kept):
            return change_scores(self._run(change_inputs(inputs), count, kept), inputs)

    return TokenGenerator(constants_of(model), DecoderEntry(None, SIGNATURE, Faulty))


def noisy(deviation):
    random = np.random.default_rng(0)
    return lambda scores, inputs: scores + random.normal(0, deviation, scores.shape).astype(np.float32)


def verdicts(subject, generator, limit=0.005):
    checks, held = subject[2].passages, subject[3].passages
    return check_exact_generation(generator, checks, Gate()), check_lossy_generation(
        generator, checks, held, Gate(), limit
    )


def test_held_out_text_is_not_tuned_on_and_the_model_writes_what_the_samples_lack(subject):
    held = subject[3]
    tuned = {read_case(path).inputs["input_ids"][0, :20].tobytes() for path in (*held.calibration, *held.search)}
    judged = {read_case(each.path).inputs["input_ids"][0, :20].tobytes() for each in held.passages}
    assert len(tuned) == 30 and len(judged) == 10 and not tuned & judged
    assert 0.8 < held.own_share < 0.95


def test_a_sound_artifact_passes_both_gates(subject):
    exact, lossy = verdicts(subject, with_fault(subject))
    assert (exact.status, lossy.status) == ("verified", "verified")
    assert lossy.generation.kl < 1e-6 and lossy.generation.same_tokens == lossy.generation.free_tokens == 32


def test_the_divergence_is_that_of_the_noise_and_the_limit_decides(subject):
    exact, lossy = verdicts(subject, with_fault(subject, change_scores=noisy(0.2)))
    assert exact.status == "rejected" and "KL divergence is" in lossy.reason
    assert lossy.generation.kl == pytest.approx(0.2**2 / 2, rel=0.25)
    assert verdicts(subject, with_fault(subject, change_scores=noisy(0.2)), limit=0.03)[1].status == "verified"


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        (
            {"change_inputs": lambda inputs: inputs | {"position_ids": inputs["position_ids"].clip(0, 500)}},
            "540 tokens",
        ),
        ({"change_inputs": lambda inputs: inputs | {"attention_mask": inputs["attention_mask"] * 0 + 1}}, "padded"),
        ({"reorders": False}, "padded"),
        ({"change_scores": lambda scores, inputs: scores * (np.nan if len(scores) > 1 else 1)}, "padded"),
    ],
    ids=["late positions", "padding", "beams", "NaN"],
)
def test_a_fault_that_held_out_text_would_not_show_is_rejected(subject, fault, place):
    for verdict in verdicts(subject, with_fault(subject, **fault)):
        assert verdict.status == "rejected" and place in verdict.reason


def test_other_rules_than_those_of_generate_are_rejected(subject):
    model, start, *_ = subject
    constants = constants_of(model)
    constants["decoding"]["suppress"] = list(range(3, 80))
    for verdict in verdicts(subject, TokenGenerator(constants, DecoderEntry(None, SIGNATURE, start)), limit=1e-4):
        assert verdict.status == "rejected" and "where generate() gives" in verdict.reason


def test_the_agreement_counts_near_ties_and_the_clear_choices_do_not(subject):
    lossy = verdicts(subject, with_fault(subject, change_scores=noisy(0.08)))[1]
    found = lossy.generation
    assert lossy.status == "verified" and lossy.fidelity[0].agreement == found.top_tokens < 0.98
    assert found.clear_choices == 1
    candidate = Candidate("onnx-int8", "onnx", "int8", "verified", fidelity=lossy.fidelity, generation=found)
    assert wording.agreement(candidate) == f"{found.top_tokens:.1%}"
    assert "100% of its clear choices" in wording.generation(candidate)[0]


def test_one_lost_clear_choice_rejects_a_short_hold_out(subject, tmp_path):
    held = subject[3].passages[0]
    case = read_case(held.path)
    scores = case.outputs["logits"].copy()
    second, first = np.argsort(scores[0, 0])[-2:]
    scores[0, 0, second] = scores[0, 0, first] + 1
    write_case(tmp_path / "short.npz", Case(case.inputs, case.outputs | {"logits": scores}))
    short = dataclasses.replace(held, path=tmp_path / "short.npz")
    verdict = check_lossy_generation(with_fault(subject), (), [short], Gate(), 0.02)
    assert verdict.status == "rejected" and "of the source's clear choices" in verdict.reason
