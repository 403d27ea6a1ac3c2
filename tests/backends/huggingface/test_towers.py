"""CLIP and SigLIP with random weights, against their own calls and their pipeline."""

import base64
import json

import numpy as np
import pytest
import torch
import transformers

import modelport
from tests.driving import command
from tests.runtime.server.test_serve import ask, serving
from tests.runtime.tasks.tiny_models import SIZES, SPECIAL, TEXTS, WORDS, image, saved, tokenizer
from tests.tiers import slow

LABELS = ["a good film", "ada", "the bad one in paris"]


def towers(folder, family):
    length = 64 if family == "Siglip" else 48
    text = SIZES | {"vocab_size": len(SPECIAL + WORDS), "max_position_embeddings": length, "eos_token_id": 3}
    vision = SIZES | {"image_size": 32, "patch_size": 8, "hidden_size": 16}
    config = getattr(transformers, f"{family}Config")(
        text_config=text | {"bos_token_id": 2, "pad_token_id": 0}, vision_config=vision
    )
    sizes = {"size": {"height": 32, "width": 32}, "crop_size": {"height": 32, "width": 32}}
    words = tokenizer(length)
    words.model_input_names = ["input_ids", "attention_mask"][: 1 + (family == "CLIP")]
    processor = getattr(transformers, f"{family}Processor")(
        getattr(transformers, f"{family}ImageProcessor")(**sizes), words
    )
    return saved(folder, getattr(transformers, f"{family}Model"), config, processor)


@pytest.fixture(scope="module", params=["CLIP", slow("Siglip")])
def built(request, tmp_path_factory):
    folder = towers(tmp_path_factory.mktemp("towers") / "tiny", request.param)
    report = modelport.export(folder, None, folder.parent / "out", budget=1)
    model = modelport.load(folder.parent / "out")
    assert model.task == "embed", report.warnings
    return transformers.pipeline("zero-shot-image-classification", str(folder)), model, folder.parent / "out"


def inputs_of(pipeline, texts, images):
    padding = "max_length" if pipeline.model.config.model_type == "siglip" else True
    given = {**pipeline.tokenizer(texts, padding=padding), **pipeline.image_processor(images)}
    return {name: torch.as_tensor(np.array(each)) for name, each in given.items() if name != "token_type_ids"}


def test_each_tower_is_called_alone_and_both_give_the_sources_logits(built):
    pipeline, model, _ = built
    inputs = inputs_of(pipeline, TEXTS, [image(0), image(1)])
    with torch.no_grad():
        wanted = pipeline.model(**inputs)
        features = pipeline.model.get_image_features(inputs["pixel_values"]).pooler_output
    for name, array in model(**inputs).items():
        np.testing.assert_allclose(array, wanted[name], atol=1e-4)
    np.testing.assert_allclose(model.entry("image")(inputs["pixel_values"])["image_embeds"], features, atol=1e-5)
    got = model.predict([TEXTS[0], image(0), *TEXTS[1:], image(1)], normalize_embeddings=True)
    np.testing.assert_allclose(got[[0, 2, 3, 4]], wanted["text_embeds"], atol=1e-5)
    np.testing.assert_allclose(got[[1, 5]], wanted["image_embeds"], atol=1e-2)


@pytest.mark.parametrize("options", [{}, {"hypothesis_template": "who made {} ?"}])
def test_an_image_gets_the_pipelines_labels(built, options):
    pipeline, model, _ = built
    images = [image(2), image(3, 90, 40)]
    for ours, theirs in zip(model.predict(images, candidate_labels=LABELS, **options), images, strict=True):
        wanted = {each["label"]: each["score"] for each in pipeline(theirs, candidate_labels=LABELS, **options)}
        assert {each["label"]: each["score"] for each in ours} == pytest.approx(wanted, abs=5e-3)


def test_a_string_is_a_path_only_if_it_looks_like_one_and_never_over_http(built, tmp_path):
    _, model, bundle = built
    image(0).save(path := tmp_path / "a film.PNG")
    np.testing.assert_array_equal(model.predict(str(path)), model.predict(image(0)))
    with pytest.raises(modelport.InputError, match="is not a file"):
        model.predict("missing.jpg")
    got = [json.loads(line)["answer"] for line in command("run", bundle, "a film", path, "--json").stdout.splitlines()]
    np.testing.assert_allclose(got, model.predict(["a film", path]), atol=1e-5)
    with serving(bundle) as server:
        url = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
        given = [{"inputs": "a film"}, {"inputs": url}, path.read_bytes(), {"inputs": str(path)}]
        text, *images, named = (json.loads(ask(server, "/predict", body)[1])["outputs"] for body in given)
        assert ask(server, "/v1/embeddings", {"input": "a film"})[0] == 200
    np.testing.assert_allclose([text, *images], model.predict(["a film", path, path]), atol=1e-5)
    assert not np.allclose(named, images[0], atol=1e-2)


@pytest.mark.slow
def test_a_lossy_artifact_is_held_to_the_ranking_across_the_towers(tmp_path, monkeypatch):
    monkeypatch.setitem(SIZES, "intermediate_size", 256)
    folder, options = towers(tmp_path / "tiny", "CLIP"), {"precision": "int8", "with_kernels": True, "budget": 5}
    random = np.random.default_rng(0)
    texts = (np.pad(random.integers(5, 25, (4, 3 + n % 5)), [(0, 0), (0, 1)], constant_values=3) for n in range(120))
    samples = [
        {"input_ids": ids, "attention_mask": ids * 0 + 1, "pixel_values": random.standard_normal((1, 3, 32, 32), "f")}
        for ids in texts
    ]
    (found,) = modelport.export(folder, samples, tmp_path / "out", min_agreement=0.5, **options).candidates
    (across,) = [each for each in found.fidelity if each.name.endswith("logits_per_image")]
    assert found.status == "verified" and across.agreement > 0.5
