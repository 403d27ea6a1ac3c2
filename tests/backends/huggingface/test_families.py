"""Each family of language model, exported with its cache, against transformers' own generate."""

import dataclasses
import shutil

import numpy as np
import onnx
import pytest
import torch

import modelport
from modelport.backends.huggingface import decoder_export
from modelport.backends.huggingface.source import open_pretrained
from modelport.backends.onnx.kernels import grouped, uniform
from modelport.backends.onnx.rewrites import mends
from modelport.backends.torch.source.entry import TorchEntry
from modelport.build.core.job import Job
from modelport.build.sources.source import Context
from modelport.build.verify.divergence import Probabilities
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.engines.runner import GENERATES, KERNELS, Artifact, kv_cache_of, open_runner
from modelport.runtime.generation.generator import DecoderEntry, TokenGenerator
from tests.backends.huggingface.families import FAMILIES, VOCABULARY, constants_of, language_model, own_tokens
from tests.tiers import mostly_slow

SIGNATURE = Signature(
    tuple(TensorSpec(name, "int64", ("batch", "sequence")) for name in ("input_ids", "attention_mask")),
    (TensorSpec("logits", "float32", ("batch", "sequence", VOCABULARY)),),
    {"batch": Axis(), "sequence": Axis()},
)
MASK = (np.arange(11) >= np.array([[0], [4], [10]])).astype(np.int64)
PROMPTS = {"input_ids": np.random.default_rng(0).integers(3, VOCABULARY, MASK.shape) * MASK, "attention_mask": MASK}
READ_FROM_A_COPY = {"gemma2", "gpt_neo", "bloom", "mpt"}  # Their attention has a form of its own.


def exported(model, folder, signature=SIGNATURE, **options):
    (folder / "plain").mkdir()
    job = Job("forward", signature, folder / "plain" / "forward.onnx", options={"opset": 18} | options)
    assert decoder_export.run(job, TorchEntry(model)).declined is None
    return job


def lowered(job, step, **options):
    (folder := job.target.parents[1] / "-".join(["kernels", *options.values()])).mkdir()
    job = dataclasses.replace(job, parent=job.target, target=folder / "forward.onnx", options=options)
    step.run(job)
    return job


def opened(model, job, kernels=False):
    artifact = Artifact("onnxruntime", {"forward": job.target}, {GENERATES: True, KERNELS: kernels})
    runner = open_runner(artifact, "forward", job.signature, 1)
    return runner, TokenGenerator(constants_of(model), DecoderEntry(None, job.signature, kv_cache_of(runner)))


def written(generator, inputs, **options):
    return generator.begin(inputs, generator.options(options)).finish().tolist()


def operators(job):
    return [
        node.op_type for node in onnx.load(job.target.with_suffix(".cached.onnx"), load_external_data=False).graph.node
    ]


@pytest.mark.parametrize("family", mostly_slow(FAMILIES, 3))
def test_a_family_gives_transformers_own_tokens_and_logits(tmp_path, family):
    model = language_model(family)
    job = exported(model, tmp_path, **{"exporter": "dynamo"} if family == "cohere" else {})
    assert ("Softmax" in operators(job)) == (family in READ_FROM_A_COPY)
    searches = [{"max_new_tokens": 14, "num_beams": beams} for beams in (1, 3)]
    expected = [own_tokens(model, PROMPTS, **options) for options in searches]
    with torch.no_grad():
        logits = model(**{name: torch.from_numpy(array) for name, array in PROMPTS.items()}).logits.numpy()
    for runner, generator in (opened(model, job), opened(model, lowered(job, uniform), kernels=True)):
        assert [written(generator, PROMPTS, **options) for options in searches] == expected
        np.testing.assert_allclose(runner(PROMPTS)[0][MASK > 0], logits[MASK > 0], atol=2e-4 * np.abs(logits).max())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = language_model("llama", max_position_embeddings=1024, initializer_range=0.1)
    return model, exported(model, tmp_path_factory.mktemp("llama"))


def test_a_long_prompt_goes_in_parts_and_the_cache_grows(llama):
    model, job = llama
    prompt = {"input_ids": np.random.default_rng(1).integers(3, VOCABULARY, (1, 530))}
    options = {"max_new_tokens": 200, "min_new_tokens": 200}
    assert written(opened(model, job)[1], prompt, **options) == own_tokens(model, prompt, **options)


@pytest.mark.parametrize("kernels", [False, True])
def test_a_step_writes_only_its_own_place_in_the_cache(llama, kernels):
    run = kv_cache_of(opened(*llama, kernels)[0])({}, 1)

    def step(place):
        ones = np.ones((1, place + 1), np.int64)
        run({"input_ids": 7 * ones[:, :1], "attention_mask": ones, "position_ids": place * ones[:, :1]}, 1, 1)

    step(0)
    cache = run._caches["past.0.key"]
    cache[:, :, 5] = 123
    before = cache.copy()
    step(1)
    assert run._caches["past.0.key"] is cache
    assert np.flatnonzero((cache != before).any((0, 1, 3))).tolist() == [1]


@pytest.mark.parametrize(("precision", "most"), [("int8", 2e-4), ("int4", 5e-2)])
def test_weights_in_groups_stay_close_with_and_without_the_library(llama, precision, most):
    model, plain = llama
    job, wanted = (
        lowered(plain, grouped, precision=precision),
        Probabilities(opened(model, plain)[0](PROMPTS)[0][:, -1]),
    )
    assert f"Product{precision.title()}Groups" in operators(job) and "CacheAttentionFp16" in operators(job)
    weights = onnx.load(job.target, load_external_data=False).graph.initializer
    assert not [each for each in weights if list(each.dims) == [VOCABULARY, 64]], "the tied table is stored twice"
    for kernels in (True, False):
        runner, generator = opened(model, job, kernels)
        stepper = generator.stepper(PROMPTS)
        stepper.advance(PROMPTS["input_ids"][:, :-1])
        for scores in (runner(PROMPTS)[0][:, -1], stepper.advance(PROMPTS["input_ids"][:, -1:])):
            assert 0 < wanted.divergences(scores).mean() < most
    with pytest.raises(Exception, match="out of data bounds"):
        runner(PROMPTS | {"input_ids": PROMPTS["input_ids"] * 0 + VOCABULARY})


def test_the_plain_entry_takes_the_inputs_that_the_samples_have(tmp_path):
    model, ids = language_model("opt"), PROMPTS["input_ids"][:1]
    signature = dataclasses.replace(SIGNATURE, inputs=(TensorSpec("input_ids", "int32", ("batch", "sequence")),))
    runner, _ = opened(model, exported(model, tmp_path, signature))
    np.testing.assert_allclose(
        runner({"input_ids": ids.astype(np.int32)})[0], model(torch.from_numpy(ids)).logits.detach(), atol=1e-3
    )


@pytest.mark.slow
def test_a_mixture_of_experts_gets_a_kv_cache(tmp_path):
    sizes = {"intermediate_size": 32, "num_local_experts": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    (model := language_model("mixtral", num_hidden_layers=1, **sizes)).save_pretrained(tmp_path / "model")
    report = modelport.export(tmp_path / "model", None, tmp_path / "out")
    assert not any("no KV cache" in each for each in report.warnings)
    tokens = modelport.load(tmp_path / "out").generate(**PROMPTS, max_new_tokens=14)
    assert tokens.tolist() == own_tokens(model, PROMPTS, max_new_tokens=14)


def test_a_mended_graph_keeps_its_kv_cache_and_one_copy_of_its_weights(tmp_path):
    model = language_model("llama", hidden_act="relu")
    plain = exported(model, tmp_path)
    (tmp_path / "mended").mkdir()
    job = dataclasses.replace(plain, parent=plain.target, target=tmp_path / "mended" / "forward.onnx")
    assert mends.keep_nans(job).declined is None
    assert operators(job).count("Where") == operators(plain).count("Where") + 2
    assert len(list(job.target.parent.glob("*.data"))) == 1
    shutil.rmtree(plain.target.parent)
    assert written(opened(model, job)[1], PROMPTS, max_new_tokens=14) == own_tokens(model, PROMPTS, max_new_tokens=14)


def test_a_model_with_other_state_is_left_to_the_plain_routes(tmp_path):
    job = Job("forward", SIGNATURE, tmp_path / "forward.onnx", options={"opset": 18})
    assert "not a plain one of keys and values" in decoder_export.run(job, TorchEntry(language_model("mamba"))).declined


def test_a_folder_without_a_tokenizer_needs_no_samples(tmp_path):
    language_model("gpt2", n_positions=16).save_pretrained(tmp_path)
    source = open_pretrained(tmp_path, Context())
    entry = source.entries["forward"]
    calls = entry.bind((sample.name, sample.data) for sample in source.encoder.dummy_samples())
    assert [entry(inputs)["logits"].shape for inputs in calls] == [(1, length, VOCABULARY) for length in (7, 12, 16)]
