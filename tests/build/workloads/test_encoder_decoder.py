"""Encoder-decoder models, small and with random weights, against transformers' own generate."""

import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import modelport
from modelport.backends.huggingface.seq2seq import as_entries
from modelport.runtime.generation.loop import decode_greedily
from modelport.runtime.generation.rules import Decoding

TOKENS = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 2, "vocab_size": 40}
SIZES = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 32}.items()
}
RANDOM = np.random.default_rng(0)


def whisper():
    places = {"max_source_positions": 12, "max_target_positions": 24, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(
        d_model=16, num_mel_bins=8, bos_token_id=2, init_std=1.0, **TOKENS | SIZES | places
    )
    calls = [{"input_features": RANDOM.standard_normal((rows, 8, 24), np.float32)} for rows in (1, 1, 3)]
    return transformers.WhisperForConditionalGeneration(config), calls


def sentences():
    calls = [{"input_ids": RANDOM.integers(3, 40, shape)} for shape in ((1, 5), (1, 8), (3, 11))]
    for call in calls:
        call["attention_mask"] = np.ones_like(call["input_ids"])
    calls[-1]["attention_mask"][1, 6:] = 0
    return calls


def t5():
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2, **TOKENS)
    return transformers.T5ForConditionalGeneration(config), sentences()


def bart():
    """It drops a full mask, and its fused attention checks no lengths. Neither may part the axes of its cache."""
    config = transformers.BartConfig(d_model=16, max_position_embeddings=64, init_std=0.5, **TOKENS | SIZES)
    return transformers.BartForConditionalGeneration(config), sentences()


@pytest.mark.slow
@pytest.mark.parametrize("build", [whisper, t5, bart])
def test_a_bundle_generates_the_same_tokens_and_needs_no_torch(tmp_path, build):
    torch.manual_seed(0)
    source, (*samples, unseen) = build()
    source.generation_config = transformers.GenerationConfig(max_length=24, **TOKENS)
    source.eval().save_pretrained(tmp_path / "model")
    report = modelport.export(tmp_path / "model", samples, tmp_path / "out", budget=1)
    assert report.generates and [entry.name for entry in report.entries] == ["encoder", "decoder"]
    tensors = {name: torch.from_numpy(array) for name, array in unseen.items()}
    expected = transformers.GenerationMixin.generate(source, **tensors).tolist()
    np.savez(tmp_path / "call.npz", **unseen)
    code = """import sys, numpy, modelport
print(modelport.load("out").generate(**numpy.load("call.npz")).tolist(), "torch" in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == f"{expected} False\n"
    assert (tmp_path / "out" / "onnx-fp32" / "decoder.cached.onnx").exists()
    options = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 9, "eos_token_id": [1, 7, 20]}
    expected = transformers.GenerationMixin.generate(source, **tensors, **options).tolist()
    model = modelport.load(tmp_path / "out")
    assert model.generate(**unseen, **options).tolist() == expected
    forced = {"forced_bos_token_id": 9, "max_new_tokens": 5}
    if build is not whisper:
        wanted = transformers.GenerationMixin.generate(source, **tensors, **forced)
        assert model.generate(**unseen, **forced).tolist() == wanted.tolist()
    with mock.patch("modelport.runtime.model.generating.kv_cache_of", return_value=None):  # As for another runtime.
        assert modelport.load(tmp_path / "out").generate(**unseen, **options).tolist() == expected


@pytest.mark.slow
def test_a_decoder_in_groups_is_judged_by_the_gate_for_generation(tmp_path):
    torch.manual_seed(0)
    config = transformers.T5Config(
        d_model=64, d_kv=16, d_ff=96, num_layers=1, num_heads=4, **TOKENS | {"vocab_size": 80}
    )
    source = transformers.T5ForConditionalGeneration(config).eval()
    source.generation_config = transformers.GenerationConfig(max_length=12, min_length=12, **TOKENS)
    source.save_pretrained(tmp_path / "model")
    samples = [
        {"input_ids": ids, "attention_mask": ids * 0 + 1}
        for n in range(24)
        for ids in [RANDOM.integers(3, 80, (1, 9 + n))]
    ]
    report = modelport.export(tmp_path / "model", samples, tmp_path / "out", precision="int4", max_kl=0.02, budget=20)
    (found,) = report.candidates
    assert found.status == "verified" and 0 < found.generation.kl < found.generation.max_kl == 0.02
    model = modelport.load(tmp_path / "out")
    tokens, stream = model.generate(**samples[0]), model.stream()
    known = model.entry("encoder")(**samples[0]) | {"attention_mask": samples[0]["attention_mask"]}
    assert [stream(**known, tokens=tokens[:, [n]])["logits"][0, 2:].argmax() + 2 for n in range(8)] == tokens[
        0, 1:9
    ].tolist()


def test_a_model_that_the_two_entries_do_not_reproduce_is_refused():
    source, calls = t5()
    source.lm_head.register_forward_hook(lambda _, inputs, scores: scores * scores.shape[1])
    with pytest.raises(modelport.InputError, match="other scores when it is split"), torch.no_grad():
        as_entries(source.eval())[0].whole(**{name: torch.from_numpy(array) for name, array in calls[0].items()})


def test_the_prompt_is_forced_suppressed_tokens_are_skipped_and_finished_rows_are_padded():
    rules = Decoding([[9], [3, 4]], stop=[1], pad=0, max_length=9, suppress=[7], suppress_first=[1])
    wanted = iter([[(5, 4), (5, 3)], [(1, 6), (7, 5)], [(1, 2), (6, 2)], [(5, 2), (1, 2)]])

    def step(tokens):
        scores = np.zeros((2, 10))
        for row, (best, second) in enumerate(next(wanted)):
            scores[row, [best, second]] = 2, 1
        return scores

    assert decode_greedily(step, 2, rules).tolist() == [[9, 4, 6, 1, 0], [9, 3, 5, 6, 1]]


def generated(source, call):
    """Through the rules as a bundle stores them, and with the warnings."""
    parts, warnings = as_entries(source.eval())
    parts.whole.rules = Decoding(**json.loads(json.dumps(parts.constants["decoding"])))
    tensors = {name: torch.from_numpy(array) for name, array in call.items()}
    with torch.no_grad():
        return parts.whole(**tensors)["tokens"].tolist(), warnings, tensors


@pytest.mark.parametrize(
    "settings",
    [
        {"max_length": 6},
        {"max_new_tokens": 5, "forced_bos_token_id": 7},
        {"forced_eos_token_id": 1, "max_length": 9},
        {"sequence_bias": [[[9], 30.0], [[9, 9, 5], 60.0]]},
        {"sequence_bias": [[[1], 30.0]], "min_new_tokens": 4},
        {"sequence_bias": [[[1], 30.0]], "min_length": 4, "forced_bos_token_id": 7},
        {"sequence_bias": [[[9], 30.0]], "bad_words_ids": [[9, 9]]},
        {"no_repeat_ngram_size": 2},
        {"repetition_penalty": 3.0},
    ],
    ids=str,
)
def test_generation_follows_the_models_own_settings(settings):
    torch.manual_seed(0)
    source, calls = bart()
    source.generation_config = transformers.GenerationConfig(max_length=14, **TOKENS)
    plain = generated(source, calls[-1])[0]
    source.generation_config.update(**settings)
    tokens, warnings, tensors = generated(source, calls[-1])
    assert tokens == source.generate(**tensors).tolist() != plain and not warnings


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({"forced_decoder_ids": [[1, 31], [2, 33]]}, [2, 31, 33, 39]),
        ({"forced_decoder_ids": [[1, 31], [2, 33], [3, 39]], "max_length": 5}, [2, 31, 33, 39]),
        ({"forced_decoder_ids": [[1, 31], [2, 33]], "language": "English"}, [2, 30, 32, 39]),
        ({"language": "de", "task": "translate"}, [2, 31, 33, 39]),
    ],
)
def test_whisper_is_prompted_with_its_own_language_and_task(settings, prompt):
    torch.manual_seed(0)
    source, calls = whisper()
    ids = {"lang_to_id": {"<|en|>": 30, "<|de|>": 31}, "task_to_id": {"transcribe": 32, "translate": 33}}
    source.generation_config = transformers.GenerationConfig(no_timestamps_token_id=39, **TOKENS | ids | settings)
    tokens, _, tensors = generated(source, calls[0])
    assert tokens[0][:4] == prompt
    assert tokens == source.generate(**tensors, return_dict_in_generate=True).sequences.tolist()


def test_what_is_not_followed_is_named_or_refused():
    torch.manual_seed(0)
    source, calls = bart()
    source.generation_config = transformers.GenerationConfig(num_beams=3, encoder_no_repeat_ngram_size=2, **TOKENS)
    first, second = generated(source, calls[0])[1]
    assert "own encoder_no_repeat_ngram_size." in first and "states no max_length" in second
    own = source.generate
    source.generate = lambda *args, **kwargs: own(*args, **kwargs, sequence_bias=[[[9], 99.0]])
    with pytest.raises(modelport.InputError, match=r"own generate\(\) gives \[9, 9, 9, 9\] from token 1 on"):
        generated(source, calls[0])
