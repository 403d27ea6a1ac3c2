"""Bundles answer through `predict` and `run`, with neither torch nor transformers to be had."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import modelport
from tests.driving import command, export, write_model
from tests.runtime.tasks.tiny_models import SPECIAL, TEXTS, WORDS, audio, image, saved, tokenizer

pytestmark = pytest.mark.slow

WITHOUT_FRAMEWORKS = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "sentence_transformers"]))
runpy.run_module("modelport", run_name="__main__")
"""


def run_alone(*arguments, stdin=None):
    line = [sys.executable, "-c", WITHOUT_FRAMEWORKS, "run", *map(str, arguments)]
    done = subprocess.run(line, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def answers(*arguments, **options):
    return [json.loads(line)["answer"] for line in run_alone(*arguments, "--json", **options).stdout.splitlines()]


def test_texts_are_embedded_in_their_order_whatever_their_lengths(embedder):
    source, bundle = embedder
    model, generator = modelport.load(bundle), np.random.default_rng(0)
    texts = [" ".join(generator.choice(WORDS[:12], length)) for length in generator.integers(0, 30, 200)]
    assert model.task == "embed"
    np.testing.assert_allclose(model.predict(texts), source.encode(texts), atol=1e-5)
    copied = pickle.loads(pickle.dumps(model))  # noqa: S301 - made here
    np.testing.assert_allclose(copied.predict(texts[0]), source.encode(texts[0]), atol=1e-5)
    assert len(model.predict([])) == 0
    with pytest.warns(UserWarning, match="Input 2 was cut to the model's limit of 32 tokens"):
        np.testing.assert_allclose(model.predict(["a", "bad " * 99])[1], source.encode("bad " * 99), atol=1e-5)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (7, {}, "takes text"),
        ([None], {}, "takes text"),
        ("\ud800", {}, "not valid text"),
        ("a", {"k": 1}, 'option "k"'),
    ],
)
def test_bad_input_is_named(embedder, given, options, message):
    with pytest.raises(modelport.InputError, match=message):
        modelport.load(embedder[1]).predict(given, **options)


def test_run_prints_answers_and_still_takes_samples(embedder):
    source, bundle = embedder
    got = answers(bundle, TEXTS[0], "-", stdin="\n".join(TEXTS[1:]))
    np.testing.assert_allclose(got, source.encode(TEXTS), atol=1e-5)
    assert run_alone(bundle, "a good film").stdout.endswith(", ...] (16 numbers)\n")
    results = json.loads(run_alone(bundle, "--samples", bundle.parent / "texts.txt", "--json").stdout)
    np.testing.assert_allclose([each["outputs"]["sentence_embedding"][0] for each in results], got, atol=1e-5)
    assert "either inputs" in command("run", bundle, status=2).stderr


def test_a_tokenizers_key_that_the_model_ignores_is_taken(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=len(SPECIAL + WORDS), dim=8, n_layers=1, n_heads=1, hidden_dim=8)
    source = transformers.DistilBertForSequenceClassification(config).eval()
    tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    export(source, tmp_path / "texts.txt", tmp_path / "out", tokenizer=tmp_path / "tokenizer")
    model, inputs = modelport.load(tmp_path / "out"), tokenizer()("a good film")
    assert "token_type_ids" in inputs
    wanted = source(torch.tensor([inputs["input_ids"]])).logits.detach()
    np.testing.assert_allclose(model(**inputs)["logits"], wanted, atol=1e-6)
    with pytest.raises(modelport.InputError, match="colour"):
        model(**inputs, colour=[1])
    with pytest.raises(modelport.InputError, match="has no task"):
        model.predict("a good film")


def test_a_detector_with_an_encoder_and_a_decoder_gives_its_pipelines_boxes(tmp_path):
    stages = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic", "out_indices": [1]}
    sizes = {f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    sizes |= {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "num_queries": 4, "init_std": 0.3}
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(**stages), num_labels=3, **sizes)
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 32, "longest_edge": 48})
    folder = saved(tmp_path / "model", transformers.DetrForObjectDetection, config, processor)
    image(0).save(tmp_path / "wide.png")
    image(1, 80, 60).save(tall := tmp_path / "tall.png")
    modelport.export(folder, tmp_path / "wide.png", tmp_path / "out", budget=1)
    wanted = transformers.pipeline("object-detection", str(folder))(str(tall), threshold=0)
    got = modelport.load(tmp_path / "out").predict(tall, threshold=0)
    assert len(got) == len(wanted) == 4
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours["label"], ours["score"]) == (theirs["label"], pytest.approx(theirs["score"], abs=2e-3))
        assert ours["box"] == pytest.approx(theirs["box"], abs=1)
    assert answers(tmp_path / "out", tall) == [[each for each in got if each["score"] > 0.5]]


def test_a_text_to_text_model_writes_what_generate_does(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "initializer_factor": 5.0}
    config = transformers.T5Config(vocab_size=len(SPECIAL + WORDS), decoder_start_token_id=0, eos_token_id=3, **sizes)
    folder = saved(tmp_path / "model", transformers.T5ForConditionalGeneration, config, tokenizer())
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    modelport.export(folder, tmp_path / "texts.txt", tmp_path / "out", budget=1)
    source, wanted = transformers.T5ForConditionalGeneration.from_pretrained(folder), []
    for text in TEXTS:
        tokens = source.generate(tokenizer()(text, return_tensors="pt").input_ids, max_new_tokens=6)
        wanted.append({"generated_text": tokenizer().decode(tokens[0], skip_special_tokens=True)})
    assert any(each["generated_text"] for each in wanted)
    assert modelport.load(tmp_path / "out").predict(TEXTS, max_new_tokens=6) == wanted
    assert answers(tmp_path / "out", TEXTS[0])[0]["generated_text"].startswith(wanted[0]["generated_text"])


def test_a_model_file_names_its_task_and_its_preprocessing(tmp_path):
    source = """
        def get_model():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()

        def get_task():
            steps = {"short": 10, "crop": (8, 8), "mean": (0.5, 0.5, 0.5), "std": (0.25, 0.25, 0.25)}
            return {"name": "classify", "labels": ["red", "green", "blue"], "picture": steps}
    """
    image(0).save(tmp_path / "sample.png")
    modelport.export(write_model(tmp_path / "model.py", source), tmp_path / "sample.png", tmp_path / "out", budget=1)
    image(0).point([0] * 256 + [255] * 256 + [0] * 256).save(tmp_path / "green.png")
    score = np.exp(2) / (np.exp(2) + 2 * np.exp(-2))
    assert run_alone(tmp_path / "out", tmp_path / "green.png", "--top-k", 1).stdout.endswith(f": green {score:.3f}\n")
    assert "is not a file" in command("run", tmp_path / "out", "https://example.org/a.png", status=2).stderr


def test_a_task_is_described_in_the_call_and_a_misspelt_step_is_refused(tmp_path):
    class Loudness(torch.nn.Module):
        def forward(self, audio):
            return torch.stack([audio.abs().mean(1), 0.5 - audio.abs().mean(1)], 1)

    samples, task = [{"audio": audio(0)[None]}, {"audio": audio(1, 0.2)[None]}], {"name": "classify"}
    task |= {"labels": ["loud", "quiet"], "scores": "none"}
    with pytest.raises(modelport.InputError, match=r"sound\.normalize"):
        export(Loudness(), samples, tmp_path / "out", task=task | {"sound": {"rate": 16000, "normalize": True}})
    export(Loudness(), samples, tmp_path / "out", task=task | {"sound": {"rate": 16000}})
    got = modelport.load(tmp_path / "out").predict({"raw": np.full(8000, 0.4), "sampling_rate": 8000}, top_k=1)
    assert got == [{"label": "loud", "score": pytest.approx(0.4, abs=1e-3)}]
