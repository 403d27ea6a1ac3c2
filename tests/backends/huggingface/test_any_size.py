"""Vision-language models whose encoder takes a whole image of any size, against their own `generate`."""

import numpy as np
import pytest
import torch
from PIL import Image

import modelport
from modelport.runtime.core.errors import ContextError, InputError
from modelport.runtime.tasks.image_chat import user_turn
from tests.backends.huggingface.test_vision_language import NEW, QUESTION, Source, assert_same_answers
from tests.driving import command
from tests.runtime.tasks.tiny_models import image

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """It has multimodal RoPE, DeepStack, and a table of positions that is interpolated."""
    torch.manual_seed(0)
    source = Source("qwen3_vl", tmp_path_factory.mktemp("any-size"))
    report = modelport.export(source.folder, None, source.bundle, with_kernels=True)
    assert [each for each in report.warnings if "made-up" not in each] == []
    return source


@pytest.fixture
def model(source):
    return modelport.load(source.bundle)


def test_it_gives_the_sources_tokens_for_no_image_for_one_and_for_two(source, model):
    assert_same_answers(source, model)


def test_each_row_of_a_padded_batch_has_its_own_positions(source, model):
    chats = [user_turn(image(0, 40, 150), QUESTION), user_turn([], "Hi"), user_turn([image(1), image(2, 90, 20)], "?")]
    inputs = source.inputs(chats, processor_kwargs={"padding": True})
    for options in ({}, {"num_beams": 3}):
        wanted = source.model.generate(**inputs, **NEW, **options)
        assert model.generate(**inputs, **NEW, **options).tolist() == wanted.tolist()
    answers = model.predict(chats, return_full_text=False, **NEW)
    assert answers == [[{"generated_text": source.answer(chat)}] for chat in chats]
    with torch.no_grad():
        wanted, is_real = source.model(**inputs).logits, inputs["attention_mask"].bool()
    np.testing.assert_allclose(model(**inputs)["logits"][is_real], wanted[is_real], atol=1e-3)


def test_the_prompt_cache_keeps_positions_and_tells_a_blank_image_from_itself_on_its_side(source, model):
    for size in ((32, 64), (64, 32)):
        first = user_turn(Image.new("RGB", size, "red"), QUESTION)
        said = model.chat(first, **NEW)
        assert said == source.answer(first)
        later = [
            *first,
            {"role": "assistant", "content": [{"type": "text", "text": said}]},
            *user_turn(image(1), "So?"),
        ]
        assert model.chat(later, **NEW) == source.answer(later)


def test_images_of_any_size_become_the_processors_inputs(source, model):
    random, encoder = np.random.default_rng(0), model._predictor.context.image_chat_encoder
    for height, width in np.exp(random.uniform(1.5, 6.5, (60, 2))).astype(int):
        chat = user_turn(Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8)), QUESTION)
        ours, theirs = encoder.encode(chat, {}), source.inputs(chat)
        for name in ("input_ids", "image_grid_thw", "pixel_values"):
            np.testing.assert_allclose(ours[name], theirs[name], atol=1e-5)


def test_inputs_that_do_not_fit_each_other_are_refused(source, model):
    inputs = dict(source.inputs(user_turn(image(0), QUESTION)))
    for changes, message in (
        ({"image_grid_thw": None}, "image_grid_thw"),
        ({"image_grid_thw": inputs["image_grid_thw"] * 2}, "still images"),
        ({"pixel_values": inputs["pixel_values"][4:]}, "patches of"),
        ({"pixel_values_videos": inputs["pixel_values"]}, "pixel_values_videos"),
    ):
        with pytest.raises(InputError, match=message):
            model.generate(**inputs | changes)
    with pytest.raises(ContextError, match="Give fewer"):
        model.chat(user_turn(Image.new("RGB", (4_000_000, 1)), QUESTION))


def test_the_bundle_is_verified_and_compared_with_its_source(source):
    command("verify", source.bundle)
    command("diff", source.folder, source.bundle)


def test_int8_is_judged_on_samples_of_one_size_and_takes_others(source, tmp_path):
    (samples := tmp_path / "images").mkdir()
    for seed in range(8):
        image(seed, 60, 80).save(samples / f"{seed}.png")
    report = modelport.export(source.folder, samples, tmp_path / "out", precision="int8", with_kernels=True, max_kl=0.1)
    (chosen,) = (each for each in report.candidates if each.name == report.chosen)
    assert (chosen.status, chosen.generation.positions) == ("verified", 64 * 4)
    inputs = source.inputs(user_turn(image(9, 100, 30), QUESTION))
    with torch.no_grad():
        wanted = source.model(**inputs).logits.numpy()
    assert np.linalg.norm(modelport.load(tmp_path / "out")(**inputs)["logits"] - wanted) < 0.2 * np.linalg.norm(wanted)


def test_a_padded_batch_of_whole_images_is_taken_and_one_under_a_token_is_refused(tmp_path):
    source = Source("lighton_ocr", tmp_path)
    modelport.export(source.folder, None, source.bundle, with_kernels=True)
    model = modelport.load(source.bundle)
    for shown in ([image(0, 41, 150)], [image(1, 300, 90), image(2, 24, 70)]):
        inputs = source.inputs(chat := user_turn(shown, QUESTION))
        assert model.generate(**inputs, **NEW).tolist() == source.model.generate(**inputs, **NEW).tolist()
        assert model.chat(chat, **NEW) == source.answer(chat)
    with pytest.raises(RuntimeError):
        source.answer(narrow := user_turn(image(3, 7, 100), QUESTION))
    with pytest.raises(InputError, match="under the 16 pixels"):
        model.chat(narrow)
