"""Lengths past which a config changes what a model does."""

import numpy as np
import pytest
import transformers

from modelport import InputError
from modelport.backends.huggingface.generation import describe_differences, rules_of
from modelport.backends.huggingface.reference_generator import PretrainedGenerator
from modelport.build.reference.continuations import ContinuationWriter, left_padded
from modelport.build.reference.reference import Reference
from modelport.build.reference.store import Kept
from modelport.build.sources.lengths import switch_lengths
from modelport.build.verify.generation import check_exact_generation
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Case, write_case
from modelport.runtime.engines.runner import kv_cache_of
from modelport.runtime.generation.generator import DecoderEntry, TokenGenerator
from modelport.runtime.generation.rules import least_reader
from modelport.runtime.tasks.predictor import TaskPredictor
from modelport.runtime.tasks.record import TaskRecord, TextPreprocessing
from tests.backends.huggingface.families import VOCABULARY, byte_tokenizer, constants_of, language_model, own_tokens
from tests.backends.huggingface.test_families import SIGNATURE, exported, opened, written
from tests.build.verify.test_generation import verdicts, with_fault
from tests.runtime.generation.test_loop import generator_of

pytestmark = pytest.mark.slow

SWITCH = 640
NEW = {"max_new_tokens": 10, "min_new_tokens": 10}


def longrope(switch):
    factors = {"short_factor": [1.0] * 8, "long_factor": np.linspace(2, 9, 8).tolist(), "factor": 2.0}
    return {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": switch} | factors


def long_model(family, switch=SWITCH):
    own = {"original_max_position_embeddings": switch, "sliding_window": None} if family == "phi3" else {}
    sizes = {"max_position_embeddings": 1280, "vocab_size": VOCABULARY}
    return language_model(family, rope_parameters=longrope(switch), **sizes, **own)


def prompts(*lengths):
    return left_padded([np.random.default_rng(length).integers(3, VOCABULARY, length) for length in lengths], 0)


def writer_for(model, folder):
    write_case(folder / "sample.npz", Case(prompts(50)))
    samples = [Kept("sample", folder / "sample.npz", {})]
    entry = type("Entry", (), {"name": "forward", "signature": SIGNATURE, "samples": samples, "size_bytes": 1e12})
    reference = Reference("tiny", (entry,), constants_of(model), (), {})
    return ContinuationWriter(PretrainedGenerator(model, None), reference, True, folder)


@pytest.mark.parametrize(
    ("family", "settings", "lengths"),
    [
        ("llama", {}, ()),
        ("llama", {"rope_parameters": longrope(100), "hidden_size": 512}, (100,)),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, (2048,)),
        ("mistral", {"sliding_window": 300}, (300,)),
        ("mistral", {"sliding_window": 300, "max_position_embeddings": 300}, ()),
        ("llama4", {"text_config": {"attention_chunk_size": 50, "floor_scale": 70}}, (50, 70)),
        ("t5", {}, (128,)),
    ],
)
def test_the_lengths_follow_from_the_config(family, settings, lengths):
    assert switch_lengths(transformers.AutoConfig.for_model(family, **settings)) == lengths


@pytest.fixture(scope="module", params=["phi3", "llama"])
def switching(request, tmp_path_factory):
    """At the switch, the first reads its text again, and the second keeps its cache."""
    model = long_model(request.param)
    return model, *opened(model, exported(model, tmp_path_factory.mktemp(request.param), exporter="dynamo"))


@pytest.mark.parametrize(
    ("lengths", "beams"),
    [([630], 1), ([635], 1), ([640], 1), ([641], 1), ([1200], 1), ([636, 20], 1), ([700, 600], 1), ([636], 2)],
    ids=str,
)
def test_longrope_gives_transformers_tokens_on_each_side_of_its_switch(switching, lengths, beams):
    model, _, generator = switching
    inputs, options = prompts(*lengths), NEW | {"num_beams": beams}
    assert written(generator, inputs, **options) == own_tokens(model, inputs, **options)


def test_without_a_cache_the_switch_is_crossed_rightly_or_refused(switching):
    model, inputs = switching[0], prompts(636)
    if model.config.model_type == "phi3":
        assert written(generator_of(model), inputs, **NEW) == own_tokens(model, inputs, **NEW)
    else:
        with pytest.raises(InputError, match="grows past 640 tokens"):
            written(generator_of(model), inputs, **NEW)


def test_a_long_prompt_in_a_list_does_not_switch_the_short_ones(switching, tmp_path):
    (tmp_path / "processor").mkdir()
    byte_tokenizer([]).save(str(tmp_path / "processor/tokenizer.json"))
    record = TaskRecord("generate", "text", ("tokens",), "input_ids", text=TextPreprocessing())
    predictor = TaskPredictor(record, tmp_path, SIGNATURE, dict, None, switching[2])
    texts = ["A-short-one", "long" * 170]
    assert predictor.answers(texts, NEW) == [predictor.answers([text], NEW)[0] for text in texts]


def test_the_gate_passes_the_switch_and_rejects_what_ignores_it(switching, tmp_path):
    model, runner, generator = switching
    continuations, constants = writer_for(model, tmp_path).for_exact_gate().passages, constants_of(model)
    assert check_exact_generation(generator, continuations, Gate()).status == "verified"
    assert least_reader(["forward"], constants) == 5
    config = constants["decoding_habits"]
    other_way = [] if config["cache_resets"] else [SWITCH]
    for change, length in (({"rope_switches": []}, ""), ({"cache_resets": other_way}, "634")):
        changed = constants | {"decoding_habits": config | change}
        faulty = TokenGenerator(changed, DecoderEntry(None, SIGNATURE, kv_cache_of(runner)))
        verdict = check_exact_generation(faulty, continuations, Gate())
        assert verdict.status == "rejected" and f"a prompt of {length}" in verdict.reason


def test_a_switch_within_the_held_out_text_is_no_fault(tmp_path):
    model = long_model("phi3", 24)
    writer, start = (
        writer_for(model, tmp_path),
        kv_cache_of(opened(model, exported(model, tmp_path, exporter="dynamo"))[0]),
    )
    subject = model, start, writer.for_exact_gate(), writer.for_lossy_gate()
    exact, lossy = verdicts(subject, with_fault(subject))
    assert (exact.status, lossy.status) == ("verified", "verified") and lossy.generation.kl < 1e-6


def test_a_fault_past_a_wide_window_is_rejected(tmp_path):
    sizes = {"max_position_embeddings": 2400, "num_hidden_layers": 1}
    model, unbounded = (language_model("mistral", sliding_window=window, **sizes) for window in (2200, None))
    generator = opened(model, exported(unbounded, tmp_path))[1]
    verdict = check_exact_generation(generator, writer_for(model, tmp_path).for_exact_gate().passages, Gate())
    assert verdict.status == "rejected" and "a prompt of 2240 tokens" in verdict.reason


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({"sliding_window": 20000, "max_position_embeddings": 40000}, 20000),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, 128),
    ],
)
def test_a_prompt_past_a_switch_that_was_not_verified_is_refused(settings, context):
    model = language_model("mistral", **settings)
    generator = TokenGenerator(constants_of(model), DecoderEntry(None, SIGNATURE))
    with pytest.raises(InputError, match=f"context of {context:,}"):
        written(generator, prompts(context + 1))
    assert len(describe_differences(model, rules_of(model))) == (context == 20000)
