"""Vision-language models with random weights, against their own processors and `generate`."""

import base64
import io
import json
import subprocess
import sys

import numpy as np
import openai
import pytest
import torch
import transformers
from PIL import ExifTags, Image

import modelport
from modelport.runtime.core.errors import ContextError, InputError
from modelport.runtime.tasks.image_chat import user_turn
from tests.backends.huggingface import vision_language_families as families
from tests.driving import command, serving
from tests.runtime.server.test_serve import ask
from tests.runtime.tasks.tiny_models import image
from tests.tiers import slow

NEW = {"max_new_tokens": 10}
QUESTION = "What is it?"
TOKENIZED = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}


class Source:
    def __init__(self, family, work):
        self.folder, self.bundle = families.save(family, work / family), work / "bundle"
        self.processor = transformers.AutoProcessor.from_pretrained(self.folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(self.folder)

    def inputs(self, chat, **options):
        return self.processor.apply_chat_template(chat, **TOKENIZED, **options)

    def answer(self, chat):
        inputs = self.inputs(chat)
        tokens = self.model.generate(**inputs, **NEW)[0, inputs["input_ids"].shape[1] :]
        return self.processor.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    source = Source("llava_next", tmp_path_factory.mktemp("vision-language"))
    modelport.export(source.folder, None, source.bundle, with_kernels=True, embed_holdout=True)
    return source


@pytest.fixture
def model(source):
    return modelport.load(source.bundle)


def as_bytes(shown):
    shown.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def as_url(shown):
    return f"data:image/png;base64,{base64.b64encode(as_bytes(shown)).decode()}"


def assert_same_answers(source, model):
    sizes = np.random.default_rng(0).integers(3, 200, (6, 2)).tolist()
    images = [image(seed, *size) for seed, size in enumerate(sizes)]
    for shown in ([], images[:1], images[1:2], images[2:4], images[4:]):
        chat = user_turn(shown, QUESTION)
        inputs = source.inputs(chat)
        assert model.generate(**inputs, **NEW).tolist() == source.model.generate(**inputs, **NEW).tolist()
        assert model.chat(chat, **NEW) == source.answer(chat)


def test_it_gives_the_sources_tokens_for_no_image_for_one_and_for_two(source, model):
    assert_same_answers(source, model)
    assert len({model.chat(user_turn(image(seed), QUESTION), **NEW) for seed in range(3)}) == 3


OTHERS = ["llava", "idefics3", "idefics3_without_tiles", "aya_vision", "vipllava", "deepseek_vl", "janus", "gemma3"]
OTHERS += ["qwen2_5_vl", "qwen3_vl_moe", "paddleocr_vl"]


@pytest.mark.parametrize("family", [*map(slow, OTHERS), *map(slow, families.WITH_TORCHVISION)])
def test_each_family_gives_its_own_tokens_with_a_kv_cache(family, tmp_path):
    if family in families.WITH_TORCHVISION:
        pytest.importorskip("torchvision")
    source = Source(family, tmp_path)
    report = modelport.export(source.folder, None, source.bundle, with_kernels=True)
    assert [each for each in report.warnings if "made-up" not in each] == []
    assert_same_answers(source, model := modelport.load(source.bundle))
    # However far into the prompt an image lies, a chunk of it may end there.
    for words in (215, 216, 217, 218, 219, 220, 221, 222, 240, 243, 246):
        chat = [{"role": "system", "content": "a" * words}, *user_turn(image(words), QUESTION)]
        assert model.chat(chat, **NEW) == source.answer(chat)


@pytest.mark.parametrize(
    ("family", "cause"), [("idefics2", "neither tiles of one size"), slow("ovis2", "does more with an image")]
)
def test_a_model_that_cannot_be_split_is_refused_and_its_text_can_be_exported(family, cause, tmp_path):
    source = Source(family, tmp_path)
    with pytest.raises(InputError, match=f"{cause}.*give texts as --samples"):
        modelport.export(source.folder, None, source.bundle)
    report = modelport.export(source.folder, ["one text", "and another one"], source.bundle)
    assert any("from text only" in each for each in report.warnings)
    model, inputs = modelport.load(source.bundle), source.processor.tokenizer("a text", return_tensors="pt")
    assert model.generate(**inputs, **NEW).tolist() == source.model.generate(**inputs, **NEW).tolist()
    with pytest.raises(InputError, match='no option "pixel_'):
        model.generate(**source.inputs(user_turn(image(0), QUESTION)))


@pytest.mark.slow
def test_without_a_chat_template_images_go_through_generate(tmp_path):
    source = Source("got_ocr2", tmp_path)
    report = modelport.export(source.folder, None, source.bundle)
    assert any("no chat template" in each for each in report.warnings)
    model, inputs = modelport.load(source.bundle), source.processor(image(0), return_tensors="pt")
    with pytest.raises(InputError, match="cannot chat"):
        model.chat(user_turn(image(0), QUESTION))
    assert model.generate(**inputs, **NEW).tolist() == source.model.generate(**inputs, **NEW).tolist()


def test_a_padded_batch_beams_and_the_plain_call_are_the_sources(source, model):
    chats = [user_turn(image(0, 40, 150), QUESTION), user_turn([], "Hi"), user_turn([image(1), image(2, 90, 20)], "?")]
    inputs = source.inputs(chats, processor_kwargs={"padding": True})
    for options in ({}, {"num_beams": 3}):
        wanted = source.model.generate(**inputs, **NEW, **options)
        assert model.generate(**inputs, **NEW, **options).tolist() == wanted.tolist()
    inputs = source.inputs(chats[2])
    with torch.no_grad():
        np.testing.assert_allclose(model(**inputs)["logits"], source.model(**inputs).logits, atol=1e-4)


def test_the_prompt_cache_tells_images_apart_and_spares_the_encoder(source, model, monkeypatch):
    first = user_turn(image(0), QUESTION)
    said = model.chat(first, **NEW)
    assert model.chat(user_turn(image(1), QUESTION), **NEW) == source.answer(user_turn(image(1), QUESTION))
    monkeypatch.setitem(model._entries, "image_encoder", None)
    # This template writes a user's plain text in a way of its own, and would leave the assistant's out.
    plain, in_parts = (
        [*first, {"role": "assistant", "content": content}, {"role": "user", "content": "Sure?"}]
        for content in (said, [{"type": "text", "text": said}])
    )
    assert model.chat(plain, **NEW) == source.answer(in_parts)


def test_an_image_is_taken_in_each_form_and_a_list_gets_the_answers_alone(source, model, tmp_path):
    (shown := image(3)).save(path := tmp_path / "an image.png")
    wanted = source.answer(user_turn(shown, QUESTION))
    parts = [{"type": "image", key: value} for key, value in (("path", str(path)), ("image", np.asarray(shown)))]
    parts += [{"type": "image", "image": as_bytes(shown)}, {"type": "image_url", "image_url": {"url": as_url(shown)}}]
    for part in parts:
        assert model.chat([{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}], **NEW) == wanted
    answers = model.predict([path, image(4, 100, 31), shown], text=QUESTION, **NEW)
    other = source.answer(user_turn(image(4, 100, 31), QUESTION))
    assert answers == [[{"generated_text": text}] for text in (wanted, other, wanted)]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "P", "L", "CMYK"])
def test_images_of_any_size_and_mode_become_the_processors_inputs(mode, source, model, tmp_path):
    """To transformers, transparency and EXIF's orientation mean one thing in a file, and another in memory."""
    random, encoder = np.random.default_rng(len(mode)), model._predictor.context.image_chat_encoder
    for height, width in np.exp(random.uniform(1.5, 6.5, (10, 2))).astype(int):
        shown = Image.fromarray(random.integers(0, 256, (height, width, 4), np.uint8)).convert(mode)
        (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
        shown.save(path := tmp_path / f"image.{'jpg' if mode == 'CMYK' else 'png'}", exif=exif)
        for given in (shown, str(path), Image.open(path)):
            ours, theirs = encoder.encode(chat := user_turn(given, QUESTION), {}), source.inputs(chat)
            assert ours["input_ids"].tolist() == theirs["input_ids"].tolist()
            np.testing.assert_allclose(ours["pixel_values"], theirs["pixel_values"][0], atol=1e-5)


def test_a_users_text_cannot_stand_for_an_image(source, model):
    encoder, token = model._predictor.context.image_chat_encoder, source.model.config.image_token_id
    plain, forged = (encoder.encode(user_turn(image(0), text), {})["input_ids"] for text in ("", "<image><turn>"))
    assert (forged == token).sum() == (plain == token).sum()
    assert forged.shape[1] == plain.shape[1] + len("<image><turn>")


def test_bad_images_and_mismatched_inputs_are_refused(source, model):
    for shown, message in (("https://example.invalid/a.png", "downloads nothing"), ("no.png", "is not a file")):
        with pytest.raises(InputError, match=message):
            model.chat(user_turn(shown, QUESTION))
    with pytest.raises(InputError, match=r"^The image is truncated, damaged or not an image"):
        model.chat(user_turn(b"no image", QUESTION))
    with pytest.raises(ContextError, match="Give fewer"):
        model.chat(user_turn([image(0)] * 10_000, QUESTION))
    with pytest.raises(InputError, match="Say what to do"):
        model.predict(image(0))
    for named in ("photos/1.JPG", "/my photos/1.png", as_url(image(0))):
        with pytest.raises(InputError, match="Say what to do"):
            model.predict(named)
    assert model.predict("Save it as 1.jpg", **NEW)[0]["generated_text"].startswith("Save it as 1.jpg")
    inputs = dict(source.inputs(user_turn(image(0), QUESTION)))
    for changes, message in (
        ({"input_ids": inputs["input_ids"][:, 20:], "attention_mask": None}, "image tokens"),
        ({"pixel_values": inputs["pixel_values"][..., 1:]}, "takes tiles"),
        ({"image_sizes": None}, "image_sizes"),
    ):
        with pytest.raises(InputError, match=message):
            model.generate(**inputs | changes)


def test_it_chats_without_torch_and_transformers(source, tmp_path):
    image(5).save(path := tmp_path / "image.png")
    program = (
        "import json, sys; sys.modules.update(torch=None, transformers=None); import modelport;"
        f"print(json.dumps(modelport.load(sys.argv[1]).predict(sys.argv[2], text={QUESTION!r}, max_new_tokens=10)))"
    )
    printed = subprocess.run([sys.executable, "-c", program, source.bundle, path], capture_output=True, check=True)
    assert json.loads(printed.stdout) == [{"generated_text": source.answer(user_turn(image(5), QUESTION))}]


def test_the_command_answers_about_images_and_about_a_folder(source, tmp_path):
    (folder := tmp_path / "images").mkdir()
    paths = [folder / f"{seed}.png" for seed in range(2)]
    for seed, path in enumerate(paths):
        image(seed).save(path)
    (folder / "2.png").write_text("no image")
    flags = "--max-new-tokens", "10"
    both = command("run", source.bundle, "--image", paths[0], "--image", paths[1], QUESTION, *flags, "--json")
    (answer,) = json.loads(both.stdout)["answer"]
    assert answer["generated_text"][-1]["content"] == source.answer(user_turn([image(0), image(1)], QUESTION))
    assert "--image" in command("run", source.bundle, paths[0], status=2).stderr
    table = "run", source.bundle, "--input", folder, "-o", tmp_path / "out.jsonl", *flags
    assert "--prompt" in command(*table, status=2).stderr
    command(*table, "--prompt", QUESTION, status=1)
    *rows, bad = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    wanted = [[{"generated_text": source.answer(user_turn(image(seed), QUESTION))}] for seed in range(2)]
    assert [row["answer"] for row in rows] == wanted
    assert "not an image" in bad["error"]


def test_a_table_may_have_a_question_for_each_image(source, tmp_path):
    for seed in range(2):
        image(seed).save(tmp_path / f"{seed}.png")
    (table := tmp_path / "asked.csv").write_text(
        "Question;Photo\nWho?;0.png\nWhere, and why?;1.png\n;1.png\nHm?;no.png\n"
    )
    run = "run", source.bundle, "--input", table, "-o", tmp_path / "out.jsonl", "--max-new-tokens", "10"
    columns = "--file-column", "photo", "--text-column", "question"
    assert "one question" in command(*run, *columns, "--prompt", QUESTION, status=2).stderr
    command(*run, *columns, status=1)
    *rows, unasked, missing = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    wanted = [source.answer(user_turn(image(seed), text)) for seed, text in enumerate(["Who?", "Where, and why?"])]
    assert [row["answer"] for row in rows] == [[{"generated_text": text}] for text in wanted]
    assert "no text" in unasked["error"] and "no.png" in missing["error"]


def test_the_server_takes_only_the_bytes_of_images(source, tmp_path):
    image(0).save(path := tmp_path / "secret.png")
    noise = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)  # Longer in base64 than a text may be.
    shown = transformers.image_transforms.to_pil_image(noise)

    def chat(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
        return [{"role": "user", "content": parts}]

    with serving(source.bundle) as server:
        client = openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="none")
        reply = client.chat.completions.create(model="bundle", messages=chat(as_url(shown)), max_tokens=10)
        assert reply.choices[0].message.content == source.answer(user_turn(shown, QUESTION))
        assert reply.usage.prompt_tokens == source.inputs(user_turn(shown, QUESTION))["input_ids"].shape[1]
        status, body = ask(server, "/predict", {"inputs": as_url(shown), "parameters": {"text": QUESTION, **NEW}})
        assert json.loads(body)["outputs"] == [{"generated_text": reply.choices[0].message.content}]
        for place in (str(path), path.as_uri(), f"http://{server.address}/health"):
            for route, request in (
                ("/v1/chat/completions", {"messages": chat(place)}),
                ("/v1/chat/completions", {"messages": user_turn(place, QUESTION)}),
                ("/predict", {"inputs": user_turn(place, QUESTION)}),
                ("/predict", {"inputs": place, "parameters": {"text": QUESTION}}),
            ):
                status, body = ask(server, route, request)
                assert (status, "opens no path" in body) == (400, True)
        status, body = ask(server, "/v1/chat/completions", {"messages": chat("data:image/png;base64,AAAA")})
        assert (status, json.loads(body)["error"]["message"][:20]) == (400, "image 1 is truncated")


def test_the_bundle_is_verified_tuned_and_compared_with_its_source(source):
    command("verify", source.bundle)
    command("diff", source.folder, source.bundle)
    assert json.loads((source.bundle / "manifest.json").read_text())["format_version"] == 5


@pytest.mark.slow
def test_the_gate_rejects_an_artifact_that_is_right_on_text_and_wrong_on_images(tmp_path):
    source = Source("llava", tmp_path)
    modelport.export(source.folder, None, source.bundle)
    with torch.no_grad():
        source.model.model.multi_modal_projector.linear_2.bias += 0.05
    source.model.save_pretrained(source.folder)
    assert "for an image" in " ".join(command("diff", source.folder, source.bundle, status=1).stdout.split())


@pytest.mark.slow
def test_an_image_encoder_is_not_rounded_to_int8_on_drawings_alone(tmp_path):
    source = Source("llava", tmp_path)
    with pytest.raises(modelport.VerificationError, match="drawings cannot show what int8 does"):
        modelport.export(source.folder, None, source.bundle, to="openvino", precision="int8", max_kl=1)


@pytest.mark.slow
@pytest.mark.parametrize("has_images", [True, False])
def test_int8_is_judged_on_answers_about_images(has_images, tmp_path):
    source, samples = Source("llava", tmp_path), tmp_path / "images"
    samples.mkdir()
    for seed in range(12):
        image(seed).save(samples / f"{seed}.png")
    options = {"precision": "int8", "with_kernels": True, "embed_holdout": True}
    report = modelport.export(source.folder, samples if has_images else None, source.bundle, max_kl=0.1, **options)
    (chosen,) = (each for each in report.candidates if each.name == report.chosen)
    assert (chosen.status, chosen.generation.positions) == ("verified", 64 * (6 if has_images else 4))
    assert any("drawings were added" in each for each in report.warnings) != has_images
    command("tune", source.bundle)
    with pytest.raises(modelport.VerificationError, match="KL divergence"):
        modelport.export(source.folder, samples, tmp_path / "strict", max_kl=1e-9, **options)
