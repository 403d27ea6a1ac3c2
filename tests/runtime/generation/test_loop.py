"""The loop and its options, with the source model itself giving the scores."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from modelport import InputError, VerificationError
from modelport.runtime.core.interruption import Abandoned, until
from modelport.runtime.generation.generator import DecoderEntry, TokenGenerator
from modelport.runtime.generation.loop import Generation
from modelport.runtime.generation.options import GenerationOptions
from modelport.runtime.generation.rules import Decoding
from modelport.runtime.generation.scores import DecodingState, draw, narrowed
from modelport.runtime.tasks.replies import Reply, stop_test
from tests.backends.huggingface.families import VOCABULARY, byte_tokenizer, constants_of, language_model, own_tokens
from tests.backends.huggingface.test_families import PROMPTS, SIGNATURE, written


def generator_of(model):
    @torch.no_grad()
    def forward(inputs):
        return {"logits": model(torch.from_numpy(inputs["input_ids"])).logits.numpy()}

    return TokenGenerator(constants_of(model), DecoderEntry(forward, SIGNATURE))


@pytest.fixture(scope="module")
def model():
    return language_model("gpt2", num_hidden_layers=1, initializer_range=0.3)


STOPS = list(range(2, VOCABULARY, 9))  # So many that beams end at different lengths.


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 15},
        {"max_new_tokens": 9, "repetition_penalty": 4.0},
        {"max_new_tokens": 12, "no_repeat_ngram_size": 2},
        {"max_new_tokens": 9, "eos_token_id": STOPS, "min_new_tokens": 3, "pad_token_id": 5},
        {"max_new_tokens": 7, "num_beams": 2, "repetition_penalty": 1.5, "no_repeat_ngram_size": 1},
        *(
            {"max_new_tokens": 7, "num_beams": 3, "num_return_sequences": 2, "eos_token_id": STOPS}
            | {"length_penalty": penalty, "early_stopping": early}
            for penalty, early in ((1.0, False), (2.0, True), (0.5, "never"), (-1.0, False))
        ),
    ],
    ids=str,
)
def test_an_option_does_what_it_does_in_transformers(model, options):
    assert written(generator_of(model), PROMPTS, **options) == own_tokens(model, PROMPTS, **options)


@pytest.mark.parametrize(
    "options", [{"top_k": 5}, {"top_k": 0, "top_p": 0.6}, {"top_k": 9, "top_p": 0.8, "min_p": 0.2}, {"top_p": 0.0}]
)
def test_sampling_keeps_the_tokens_that_transformers_keeps(options):
    scores = torch.from_numpy(np.random.default_rng(0).normal(0, 2, (20, 300)).astype(np.float32))
    settled = GenerationOptions(temperature=0.7, **options)
    got, scores = narrowed(scores.numpy(), settled), transformers.TemperatureLogitsWarper(0.7)(None, scores)
    scores = transformers.TopKLogitsWarper(settled.top_k or 300)(None, scores)
    scores = transformers.MinPLogitsWarper(settled.min_p)(
        None, transformers.TopPLogitsWarper(settled.top_p)(None, scores)
    )
    np.testing.assert_allclose(got, scores, rtol=1e-6)


def test_tokens_are_drawn_by_their_probabilities():
    scores = np.tile(np.float32([np.log(0.7), -np.inf, np.log(0.2), np.log(0.1)]), (4000, 1))
    np.testing.assert_allclose(
        np.bincount(draw(scores, np.random.default_rng(0))) / 4000, [0.7, 0, 0.2, 0.1], atol=0.02
    )


def test_the_generation_config_decides_an_answer_and_generate_stays_greedy():
    model = language_model("gpt2", num_hidden_layers=1)
    model.generation_config.update(do_sample=True, temperature=3.0, top_k=7, max_new_tokens=5)
    generator, greedy = generator_of(model), own_tokens(model, PROMPTS, do_sample=False)
    assert written(generator, PROMPTS) == written(generator, PROMPTS, temperature=0) == greedy
    answer = generator.options({}, is_answer=True)
    assert (answer.do_sample, answer.temperature, answer.top_k) == (True, 3.0, 7)
    for beams in (1, 2):
        first, again, other = (written(generator, PROMPTS, do_sample=True, seed=n, num_beams=beams) for n in (1, 1, 2))
        assert first == again != other


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"input_ids": [[5] * 128]}, {}, "128 tokens, and the model's context of 128"),
        ({"input_ids": [[5, 0]], "attention_mask": [[1, 0]]}, {}, "Pad on the left"),
        ({"input_ids": [[5], [5, 6]]}, {}, "differ in length"),
        ({"input_ids": [[VOCABULARY]]}, {}, "outside 0 to 95"),
        ({"input_ids": [[0.5]]}, {}, "whole numbers"),
        (PROMPTS, {"top_p": 2}, "top_p is 2"),
        (PROMPTS, {"max_new_tokens": True}, "max_new_tokens is True"),
        (PROMPTS, {"max_length": 4}, "Give max_new_tokens"),
        (PROMPTS, {"beams": 2}, 'no option "beams"'),
        (PROMPTS, {"num_return_sequences": 2}, "more than num_beams"),
        (PROMPTS, {"eos_token_id": 500}, "outside the vocabulary"),
        (PROMPTS, {"language": "de"}, "takes no language"),
    ],
)
def test_bad_input_is_refused_by_name(model, inputs, options, message):
    with pytest.raises(InputError, match=message):
        written(generator_of(model), inputs, **options)


def test_a_text_ends_at_the_context(model):
    assert len(written(generator_of(model), {"input_ids": [5] * 126}, max_new_tokens=9, min_new_tokens=9)[0]) == 128


def test_nan_scores_and_a_caller_who_left_end_a_generation(model):
    with until(lambda: True), pytest.raises(Abandoned):
        written(generator_of(model), PROMPTS)
    broken = DecoderEntry(lambda inputs: {"logits": np.full((1, 1, VOCABULARY), np.nan)}, SIGNATURE)
    with pytest.raises(VerificationError, match="NaN"):
        written(TokenGenerator(constants_of(model), broken), PROMPTS)


@pytest.mark.parametrize(
    ("stops", "expected"),
    [([], "añb 日本 ENx END!"), (["END"], "añb 日本 ENx "), (["本 E", "zz"], "añb 日"), (["!?"], "añb 日本 ENx END!")],
)
def test_a_reply_has_whole_characters_and_holds_back_a_stop_string(stops, expected):
    tokenizer = byte_tokenizer([])
    tokenizer.add_tokens(["D!"])
    row, is_finished = tokenizer.encode("say: añb 日本 ENx END!").ids, stop_test(tokenizer, stops)
    state = DecodingState(Decoding((), (), 0, 99), GenerationOptions(stop_strings=stops), 5, np.zeros(1))
    ends = [end for end in range(6, len(row) + 1) if is_finished and is_finished(row[:end])]
    assert [tokenizer.decode(row[:end])[-2:] for end in ends] == {"END": ["D!"], "本 E": [" E"]}.get(
        "".join(stops[:1]), []
    )
    script = iter(np.eye(tokenizer.get_vocab_size(), dtype=np.float32)[row[5:]])
    stepper = SimpleNamespace(advance=lambda tokens: next(script)[None, None])
    state = dataclasses.replace(state, rules=Decoding((), (), 0, len(row)), is_finished=is_finished)
    reply = Reply(Generation(stepper, np.array([row[:5]]), 5, state), tokenizer, True)
    pieces = list(reply)
    assert "".join(pieces) == expected and len(list(filter(None, pieces))) > 4
    assert reply.is_cut == (not ends)


@pytest.mark.parametrize("options", [{"no_repeat_ngram_size": 1}, {"repetition_penalty": 3.0}], ids=str)
def test_beams_renormalise_their_scores_if_the_generation_config_says_so(options):
    model, options = language_model("gpt2", initializer_range=0.5), options | {"num_beams": 3, "max_new_tokens": 12}
    prompts = {"input_ids": np.random.default_rng(0).integers(3, VOCABULARY, (8, 4))}
    plain = own_tokens(model, prompts, **options)
    model.generation_config.renormalize_logits = True
    assert written(generator_of(model), prompts, **options) == own_tokens(model, prompts, **options) != plain


@pytest.mark.parametrize("token", [-1, VOCABULARY])
@pytest.mark.parametrize("has_encoder", [False, True])
def test_an_id_outside_the_table_is_refused(model, token, has_encoder):
    encoder = dict if has_encoder else None
    generator = TokenGenerator(constants_of(model), DecoderEntry(None, SIGNATURE), encoder)
    with pytest.raises(InputError, match=f"outside 0 to 95: {token}"):
        written(generator, {"input_ids": [[5, token]]})
