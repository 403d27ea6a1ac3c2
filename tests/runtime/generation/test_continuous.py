"""An answer is the same in any company, and whatever the prompt cache holds."""

import numpy as np
import pytest

from modelport.backends.onnx.kernels import grouped, uniform
from modelport.runtime.engines.runner import kv_cache_of
from modelport.runtime.generation.continuous import finish_together
from modelport.runtime.generation.generator import DecoderEntry, TokenGenerator
from tests.backends.huggingface.families import FAMILIES, VOCABULARY, constants_of, language_model, own_tokens
from tests.backends.huggingface.test_families import READ_FROM_A_COPY, SIGNATURE, exported, lowered, opened
from tests.backends.huggingface.test_lengths import long_model
from tests.tiers import mostly_slow

NEW = {"max_new_tokens": 9, "min_new_tokens": 9}


def generator_for(model, job, cache_bytes=10**8, kernels=True, is_exact=False):
    entry = DecoderEntry(None, SIGNATURE, kv_cache_of(opened(model, job, kernels)[0]))
    return TokenGenerator(constants_of(model), entry, None, cache_bytes, is_exact)


def begun(generator, prompt, **options):
    """A generation, which notes its scores."""
    generation = generator.begin({"input_ids": [prompt]}, generator.options(NEW | options), is_answer=True)
    seen = generation.seen = []
    generation.watch = lambda scores, *_: seen.append(scores.tobytes())
    return generation


def alone(generator, prompt, **options):
    (generation := begun(generator, prompt, **options)).finish()
    return generation


def drawn(*lengths, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(3, VOCABULARY, length).tolist() for length in lengths]


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, 8))
def test_in_int8_a_familys_scores_keep_every_bit_in_company_and_with_the_cache(tmp_path, family):
    model = language_model(family)
    plain = exported(model, tmp_path, **{"exporter": "dynamo"} if family == "cohere" else {})
    job = lowered(plain, grouped, precision="int8")
    generator, fresh = generator_for(model, job), generator_for(model, job, 0)
    assert generator.is_invariant == (family not in READ_FROM_A_COPY)
    prompts = drawn(1, 31, 32, 90, 5, 64)
    together = finish_together([begun(generator, each, max_new_tokens=9 + len(each) % 7) for each in prompts], 4)
    assert [each.seen for each in together] == [alone(fresh, p, max_new_tokens=9 + len(p) % 7).seen for p in prompts]
    next_turn = [*together[3].tokens[0].tolist(), 7, 8, 9]
    reused = alone(generator, next_turn)
    assert reused.seen == alone(fresh, next_turn).seen
    assert reused.cached_tokens == (len(next_turn) - 4) * generator.is_invariant


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = language_model("llama", max_position_embeddings=1024, initializer_range=0.1)
    plain = exported(model, tmp_path_factory.mktemp("llama"))
    return model, plain, lowered(plain, uniform)


@pytest.mark.parametrize("kernels", [True, False])
def test_prompts_that_begin_alike_get_transformers_tokens(llama, kernels):
    model, random, (text,) = llama[0], np.random.default_rng(0), drawn(600)
    generator = generator_for(model, llama[1 + kernels], kernels=kernels, is_exact=True)
    prompts = [text[: random.integers(600)] + tail for tail in drawn(*random.integers(1, 40, 10), seed=1)]
    options = [{"num_beams": 1 + 2 * (number % 3 == 0)} for number in range(len(prompts))]
    pairs = list(zip(prompts, options, strict=True))
    found = finish_together((begun(generator, prompt, **own) for prompt, own in pairs), 3)
    assert [each.tokens.tolist() for each in found] == [
        own_tokens(model, {"input_ids": [p]}, **NEW | o) for p, o in pairs
    ]
    assert sum(each.cached_tokens for each in found) > 500


def test_a_sequence_that_gives_up_its_kv_cache_goes_on_the_same_way(llama):
    generator, (prompt,) = generator_for(llama[0], llama[2], 0), drawn(300)
    generation = begun(generator, prompt, temperature=1.0, seed=3)
    for _ in generation.steps:
        generation.forget()
    assert generation.seen == alone(generator, prompt, temperature=1.0, seed=3).seen


def test_the_prompt_cache_keeps_to_its_size_and_drops_what_was_used_longest_ago(llama):
    pool = generator_for(llama[0], llama[2]).stepper({"attention_mask": np.ones((1, 1))}).run.pool
    generator, prompts = generator_for(llama[0], llama[2], 6 * pool.page_bytes), drawn(50, 50, 50, 50)
    cached = [alone(generator, prompts[number]).cached_tokens for number in (0, 1, 2, 0, 3, 0, 1)]
    assert cached == [0, 0, 0, 49, 0, 49, 0]
    pool = generator.stepper({"attention_mask": np.ones((1, 1))}).run.pool
    assert next(pool._unused) - len(pool._spare) - len(pool._released) == 6


def test_beams_share_their_prompts_pages(llama):
    generator = generator_for(llama[0], llama[2], 0)
    pool = generator.stepper({"attention_mask": np.ones((1, 1))}).run.pool
    alone(generator, drawn(640)[0], num_beams=16)
    assert next(pool._unused) <= 20 + 2 * 16


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_each_side_of_a_rotary_switch_keeps_to_itself(tmp_path, family):
    model, (text,) = long_model(family), drawn(700)
    generator = generator_for(model, lowered(exported(model, tmp_path, exporter="dynamo"), uniform))
    prompts = [text[:length] for length in (100, 700, 636, 640, 650, 120, 641, 600)]
    found = finish_together((begun(generator, each) for each in prompts), 4)
    assert [each.tokens.tolist() for each in found] == [own_tokens(model, {"input_ids": [p]}, **NEW) for p in prompts]
    assert generator.is_invariant and sum(each.cached_tokens for each in found) > 700


def test_the_two_penalties_count_only_the_new_tokens(llama):
    generator, seen = generator_for(llama[0], llama[2]), []
    generation = begun(generator, [5] * 8, presence_penalty=0.5, frequency_penalty=-2.0)
    generation.watch = lambda scores, ruled, chosen: seen.append((scores - ruled)[0, 3:])
    new = generation.finish()[0, 8:]
    counts = np.bincount(new[:-1], minlength=VOCABULARY)[3:]
    assert counts.max() > 1 and not seen[0].any()
    np.testing.assert_allclose(seen[-1], 0.5 * (counts > 0) - 2 * counts, atol=1e-5)
