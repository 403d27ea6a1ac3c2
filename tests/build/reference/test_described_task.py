"""A task that is described by hand is held to the tensors of its model."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from modelport import InputError
from tests.runtime.tasks.tiny_models import Settled, image, tokenizer


class Then(nn.Module):
    """A small convolution, whose `classes` maps go through `finish`."""

    def __init__(self, classes, finish=lambda maps: maps):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.finish = nn.Conv2d(3, classes, 1), finish

    def forward(self, image):
        return self.finish(self.layer(image.float()))


class Words(nn.Module):
    def __init__(self, words, finish=lambda states: states):
        super().__init__()
        self.table, self.finish = nn.Embedding(words, 3), finish

    def forward(self, input_ids):
        return self.finish(self.table(input_ids))


def pooled(maps):
    return maps.mean((2, 3))


def boxes(maps):
    return maps.flatten(2).transpose(1, 2)


def described(folder, model, task, samples=None):
    samples = list(torch.rand(2, 1, 3, 8, 8)) if samples is None else samples
    return Settled(None, folder / "work", model.eval(), samples, task=task)


STEPS = {"picture": {"size": (8, 8)}}
CLASSIFY, SEGMENT, DETECT = (STEPS | {"name": name} for name in ("classify", "segment", "detect"))
WRONG = {
    "too few labels": (
        Then(3, pooled),
        CLASSIFY | {"labels": ["a", "b"]},
        'has 2 labels, and "output_0" has scores for 3',
    ),
    "too many labels": (Then(2), SEGMENT | {"labels": list("abc")}, "has 3 labels"),
    "softmax of one": (Then(1, pooled), CLASSIFY, "softmax of one score"),
    "softmax of one map": (Then(1), SEGMENT | {"scores": "softmax"}, "softmax of one score"),
    "softmax twice": (Then(3, lambda maps: pooled(maps).softmax(1)), CLASSIFY, "probabilities already"),
    "sigmoid twice": (Then(1, torch.sigmoid), SEGMENT | {"scores": "sigmoid"}, "probabilities already"),
    "logits as final": (Then(1, lambda maps: maps - 9), SEGMENT | {"scores": "none"}, "no probability"),
    "class numbers": (Then(3, lambda maps: pooled(maps).argmax(1, True)), CLASSIFY, "it reads floats"),
    "classes last": (Then(2, lambda maps: maps.permute(0, 2, 3, 1)), SEGMENT, r"needs \[batch, classes"),
    "batch last": (Then(3, lambda maps: pooled(maps).T), CLASSIFY, "batch on the first axis"),
    "a map as boxes": (Then(2), DETECT, r"have no usual form. A detector gives \[batch, N"),
    "one channel": (Then(3, pooled), CLASSIFY | {"picture": {"channels": "L"}}, "axis 1 is fixed at 3"),
    "channels last": (Then(3, pooled), CLASSIFY | {"picture": {"channels_last": True}}, "axis 1 is fixed at 3"),
    "not cropped": (
        Then(1, lambda maps: maps.flatten(1) @ torch.ones(64, 2)),
        CLASSIFY | {"picture": {"short": 8}},
        "does not take what its preprocessing gives",
    ),
    "two means": (Then(3, pooled), CLASSIFY | {"picture": {"mean": (0, 1)}}, "one for each channel"),
    "long alone": (Then(3, pooled), CLASSIFY | {"picture": {"long": 8}}, "short with an optional long"),
    "another medium": (Then(3, boxes), STEPS | {"name": "entities"}, "it takes text"),
    "labels for vectors": (Then(3, pooled), STEPS | {"name": "embed", "labels": ["a"]}, "has no classes"),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_description_that_does_not_fit_is_refused(tmp_path, case):
    model, task, message = WRONG[case]
    with pytest.raises(InputError, match=message):
        described(tmp_path, model, task)


@pytest.mark.parametrize(("dtype", "message"), [(torch.uint8, "cannot hold"), (torch.float32, "samples reach 255")])
def test_steps_must_scale_as_the_samples_are_scaled(tmp_path, dtype, message):
    samples = [torch.full((1, 3, 8, 8), value, dtype=dtype) for value in (255, 40)]
    with pytest.raises(InputError, match=message):
        described(tmp_path / "wrong", Then(3, pooled), CLASSIFY, samples)
    right = described(tmp_path, Then(3, pooled), CLASSIFY | {"picture": {"size": (8, 8), "scale": 1}}, samples)
    wanted = Then(3, pooled)(samples[1]).softmax(1).max().item()
    assert right([np.full((8, 8, 3), 40, np.uint8)])[0][0]["score"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [
        (Words(20, lambda states: states.mean(1)), "classify", "has ids up to 28"),
        (Words(40, lambda states: states.transpose(1, 2)), "entities", "tokens on the second axis"),
    ],
)
def test_a_tokenizer_must_fit_its_model(tmp_path, model, name, message):
    tokenizer().save_pretrained(tmp_path / "words")
    samples = [torch.tensor([[2, 5, 6, 3]]), torch.tensor([[2, 5, 6, 7, 3]])]
    with pytest.raises(InputError, match=message):
        described(tmp_path, model, {"name": name, "tokenizer": str(tmp_path / "words")}, samples)


@pytest.mark.parametrize(("labels", "message"), [([], "has 0 labels"), (list("abc"), "is the blank")])
def test_a_transcriber_needs_its_letters_and_a_blank(tmp_path, labels, message):
    class Frames(nn.Module):
        def forward(self, audio):
            return audio[..., None] * torch.tensor([1.0, -1.0, 0.5])

    task = {"name": "transcribe", "labels": labels, "sound": {"rate": 100}}
    with pytest.raises(InputError, match=message):
        described(tmp_path, Frames(), task, [torch.randn(1, 50), torch.randn(1, 70)])


@pytest.mark.parametrize(("classes", "scores"), [(1, "sigmoid"), (1, "none"), (3, "sigmoid")])
def test_classes_that_do_not_compete_each_have_the_pixels_above_a_half(tmp_path, classes, scores):
    def centred(maps):
        return maps - maps.mean((2, 3), True)

    model = Then(classes, centred if scores == "sigmoid" else lambda maps: centred(maps).sigmoid())
    ours, photo = described(tmp_path, model, SEGMENT | {"scores": scores}), image(0, 8, 8)
    logits = centred(model.layer(torch.tensor(np.asarray(photo) / np.float32(255)).permute(2, 0, 1)[None]))[0]
    assert np.array_equal([np.asarray(each["mask"]) > 0 for each in ours([photo])[0]], logits > 0)
    assert ours.record.needs_format_5


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_a_transparent_pixel_keeps_its_colour_as_in_the_pipelines(tmp_path, mode):
    from transformers.image_utils import load_image

    from modelport.runtime.tasks.images import as_image

    pixels = np.random.default_rng(0).integers(0, 256, (6, 7, 4), np.uint8)
    Image.fromarray(pixels).convert(mode).save(path := tmp_path / "image.png")
    with Image.open(path) as image:
        for given in (path, image):
            np.testing.assert_array_equal(as_image(given), load_image(str(path)))
    np.testing.assert_array_equal(as_image(pixels), pixels[..., :3])
