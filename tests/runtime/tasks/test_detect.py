import json
import random

import numpy as np
import pytest
import torch
from PIL import Image

import modelport
from modelport.cli.drawing import drawn
from modelport.runtime.tasks.record import ImagePreprocessing, Letterbox
from modelport.runtime.tasks.resizing import placement, resized
from tests.driving import command
from tests.runtime.tasks.detectors import (
    FORMS,
    LABELS,
    SIZE,
    Yolo,
    assert_same_boxes,
    own_answer,
    photo,
    save_with_metadata,
)
from tests.runtime.tasks.tiny_models import Settled

TASK = {"name": "detect", "labels": LABELS, "picture": {"size": SIZE, "letterbox": True}}


def photos(seed, count=4):
    chance = random.Random(seed)
    return [photo(n, *(round(2 ** chance.uniform(5, 10)) for _ in "hw")) for n in range(count)]


def described(folder, model, task=TASK):
    samples = list(torch.rand(2, 1, 3, *SIZE))
    return Settled(None, folder / "work", model.eval(), samples, task=task)


def without_smoothing(image, size, _):
    return resized(image, size[1], size[0], "opencv")


@pytest.mark.parametrize("form", FORMS)
def test_each_usual_form_gives_the_boxes_of_its_own_processing_on_images_of_any_shape(tmp_path, form):
    model, images = Yolo(form), photos(form)
    ours, wanted = described(tmp_path, model), [own_answer(model, image) for image in images]
    assert sum(map(len, wanted)) > 10
    for found, own in zip(ours(images), wanted, strict=True):
        assert_same_boxes(found, own)
    assert "taken for" in ours.warnings[0] and ours.record.needs_format_5


@pytest.mark.parametrize(("form", "classes"), [("boxes first", 2), ("objectness", 1), ("final", 2), ("apart", 1)])
def test_forms_of_one_width_are_told_apart(tmp_path, form, classes):
    model, (image,) = Yolo(form, classes), photos(classes, 1)
    ours = described(tmp_path, model, TASK | {"labels": LABELS[:classes]})
    assert_same_boxes(ours([image])[0], own_answer(model, image))


def test_without_a_letterbox_boxes_are_stretched_back_and_corners_are_not_taken_for_detr_s(tmp_path):
    model, image = Yolo("background"), photo(0, *SIZE)
    ours = described(tmp_path, model, TASK | {"picture": {"size": SIZE, "resample": 0}})
    wanted = [(label, score, box * [3, 2, 3, 2]) for label, score, box in own_answer(model, image)]
    assert_same_boxes(ours([image.resize((3 * SIZE[1], 2 * SIZE[0]), Image.Resampling.NEAREST)])[0], wanted)


def test_what_is_stated_is_followed_and_options_go_over_it(tmp_path):
    model, image = Yolo("boxes last"), photo(0, 200, 310)
    ours = described(tmp_path, model, TASK | {"boxes": {"format": "cxcywh", "iou": 0.2, "threshold": 0.5}})
    assert not ours.warnings
    assert_same_boxes(ours([image])[0], strict := own_answer(model, image, threshold=0.5, iou=0.2))
    assert_same_boxes(
        ours([image], threshold=0.1, iou=0.9)[0], loose := own_answer(model, image, threshold=0.1, iou=0.9)
    )
    assert len(loose) > len(strict) > 2 == len(ours([image], max_detections=2)[0])


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("boxes last", {"labels": list("abcdefg")}, r"3 classes, and there are 7 labels.*\[batch, N, 4 \+ classes\]"),
        ("boxes last", {"labels": []}, "do not show which numbers are classes"),
        ("boxes last", {"boxes": {"format": "xyxy"}}, "end before they begin"),
        ("boxes last", {"boxes": {"normalized": True}}, "boxes that reach"),
        ("boxes last", {"scores": "sigmoid"}, "probabilities already"),
        ("boxes last", {"boxes": {"columns": ["box", "class"]}}, 'need "box" once'),
        ("logits", {"scores": "none"}, "outside 0 to 1"),
        ("final", {"labels": ["cat"], "boxes": {"columns": ["box", "score", "class"]}}, "have the class 2"),
        ("final", {"labels": ["cat", "dog"]}, "have the class 2"),
        ("final", {"picture": {"size": SIZE, "crop": (64, 64)}}, "a crop would hide"),
    ],
)
def test_outputs_that_do_not_fit_are_refused_when_the_bundle_is_built(tmp_path, form, change, message):
    with pytest.raises(modelport.InputError, match=message):
        described(tmp_path, Yolo(form), TASK | change)


def test_an_onnx_file_with_ultralytics_metadata_needs_no_description_and_run_draws_its_boxes(tmp_path):
    model, path = Yolo("boxes last").eval(), tmp_path / "yolo.onnx"
    save_with_metadata(model, path)
    command("export", path, "--to", "onnx", "-o", tmp_path / "out", "--budget", 1)
    loaded, images = modelport.load(tmp_path / "out"), photos(0)
    for found, image in zip(loaded.predict(images), images, strict=True):
        assert_same_boxes(found, own_answer(model, image, without_smoothing))
    assert json.loads((tmp_path / "out/manifest.json").read_text())["format_version"] == 5

    for name in "ab":
        photo(1, 300, 200).save(tmp_path / f"{name}.png")
    assert "{name}" in command("run", "out", "a.png", "b.png", "-o", "x.png", cwd=tmp_path, status=2).stderr
    command("run", "out", "a.png", "b.png", "--threshold", 0.6, "-o", "drawn/{name}.png", cwd=tmp_path)
    wanted = drawn(photo(1, 300, 200), loaded.predict(tmp_path / "b.png", threshold=0.6))
    assert Image.open(tmp_path / "drawn/b.png").tobytes() == wanted.tobytes() != photo(1, 300, 200).tobytes()


def test_boxes_and_masks_are_drawn_where_they_are():
    plain, mask = Image.new("RGB", (200, 100)), Image.fromarray(np.tri(100, 200, dtype=np.uint8) * 255)
    box = {"label": "a", "score": 0.5, "box": {"xmin": 120.0, "ymin": 40.0, "xmax": 180.0, "ymax": 90.0}}
    marked = np.asarray(drawn(plain, [box, {"label": "b", "score": None, "mask": mask}])).any(2)
    assert marked[90, 120:181].all() and marked[40:91, 180].all() and marked[99, :100].all()
    assert not marked[45:89, 122:179].any() and not marked[:20, 30:].any()


def test_resizing_without_smoothing_is_bilinear_interpolation():
    for image in photos("sizes", 6):
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].float()
        wanted = torch.nn.functional.interpolate(pixels, (70, 150), mode="bilinear")[0].permute(1, 2, 0)
        assert np.abs(np.asarray(resized(image, 70, 150, "opencv")) - wanted.numpy()).max() < 1


@pytest.mark.parametrize(
    ("letterbox", "wanted"),
    [
        (Letterbox(), ((427, 640), (640, 640), (106, 0))),
        (Letterbox(stride=32), ((427, 640), (448, 640), (10, 0))),
        (Letterbox(centered=False, rounds_down=True), ((426, 640), (640, 640), (0, 0))),
        (Letterbox(upscales=False), ((200, 300), (640, 640), (220, 170))),
    ],
)
def test_each_kind_of_letterbox_places_the_image(letterbox, wanted):
    placed = placement(ImagePreprocessing((640, 640), letterbox=letterbox), 200, 300)
    assert (placed.resized, placed.whole, placed.margins) == wanted
