"""A small YOLO-style network in each usual form of outputs, and the pre- and post-processing that its user wrote."""

import numpy as np
import onnx
import torch
from PIL import Image
from torch import nn

LABELS = ["cat", "dog", "fish"]
SIZE = 96, 128


def greedy_suppression(corners, scores, classes, limit):
    def iou(a, b):
        shared = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
        return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)

    kept = []
    for n in sorted(range(len(scores)), key=lambda n: -scores[n]):
        if all(classes[n] != classes[other] or iou(corners[n], corners[other]) <= limit for other in kept):
            kept.append(n)
    return kept


class Yolo(nn.Module):
    """`form` lays out the boxes' centres and sizes, their corners, their objectness and their classes' logits."""

    def __init__(self, form, classes=3, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.head, self.form = nn.Conv2d(3, 5 + classes, 16, 16), form
        self.head.weight.data = 0.25 * torch.randn_like(self.head.weight)
        self.head.bias.data = -0.5 * self.head.weight.sum((1, 2, 3)).detach()

    def parts(self, images):
        maps = self.head(images)
        rows, columns = torch.meshgrid(torch.arange(maps.shape[2]), torch.arange(maps.shape[3]), indexing="ij")
        cells, values = torch.stack([columns, rows], -1).flatten(0, 1), maps.flatten(2).transpose(1, 2)
        centres, sizes = 16 * (cells + values[..., :2].sigmoid()), 30 + 30 * values[..., 2:4].sigmoid()
        corners = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
        return torch.cat([centres, sizes], -1), corners, values[..., 4:5].sigmoid(), values[..., 5:] - 1

    def forward(self, images):
        return FORMS[self.form][0](*self.parts(images))


def best(corners, logits):
    """The 20 best boxes, with their scores and classes, as a model gives them that needs no suppression."""
    scores, classes = logits.sigmoid().max(-1)
    scores, order = scores.topk(20)
    return corners.gather(1, order[..., None].expand(-1, -1, 4)), scores, classes.gather(1, order)


def packed(order, corners, logits):
    boxes, scores, classes = best(corners, logits)
    parts = {"b": boxes, "s": scores[..., None], "c": classes[..., None].float(), "0": 0 * scores[..., None]}
    return torch.cat([parts[letter] for letter in order], -1)


def kept(corners, logits):
    boxes, scores, classes = (each[0] for each in best(corners, logits))
    return {"boxes": boxes[scores > 0.25], "labels": classes[scores > 0.25], "scores": scores[scores > 0.25]}


def as_tensorflow(corners, logits):
    boxes, scores, classes = best(corners, logits)
    boxes = (boxes / WHOLE)[..., [1, 0, 3, 2]]
    return {"detection_boxes": boxes, "detection_classes": classes.float(), "detection_scores": scores}


def with_background(logits):
    return torch.cat([torch.ones_like(logits[..., :1]), logits], -1)


WHOLE = torch.tensor(SIZE[::-1] * 2)
# Each form's outputs, and how its user reads them.
FORMS = {
    "boxes last": (lambda c, x, o, k: torch.cat([c, k.sigmoid()], -1).transpose(1, 2), "classes"),
    "boxes first": (lambda c, x, o, k: torch.cat([c, k.sigmoid()], -1), "classes"),
    "corners": (lambda c, x, o, k: torch.cat([x, k.sigmoid()], -1), "classes"),
    "normalized": (lambda c, x, o, k: torch.cat([c / WHOLE, k.sigmoid()], -1).transpose(1, 2), "classes"),
    "logits": (lambda c, x, o, k: torch.cat([c, k], -1), "classes"),
    "with features": (lambda c, x, o, k: (torch.cat([c, k.sigmoid()], -1).transpose(1, 2), [x, k]), "classes"),
    "objectness": (lambda c, x, o, k: torch.cat([c, o, k.sigmoid()], -1), "objectness"),
    "apart": (lambda c, x, o, k: (x, k.sigmoid()), "classes"),
    "apart, scores first": (lambda c, x, o, k: (k.transpose(1, 2), c), "classes"),
    "apart, with objectness": (lambda c, x, o, k: (c, o, k.sigmoid()), "objectness"),
    "background": (lambda c, x, o, k: (with_background(k).softmax(-1), x / WHOLE), "softmax"),
    "final": (lambda c, x, o, k: packed("bsc", x, k), "final"),
    "final, class first": (lambda c, x, o, k: packed("csb", x, k)[0], "final"),
    "final, numbered": (lambda c, x, o, k: packed("0bcs", x, k)[0], "final"),
    "final, class apart": (lambda c, x, o, k: (packed("bs", x, k), best(x, k)[2]), "final"),
    "final, apart": (lambda c, x, o, k: best(x, k), "final"),
    "final, as torchvision": (lambda c, x, o, k: [kept(x, k)], "final"),
    "final, as TensorFlow": (lambda c, x, o, k: as_tensorflow(x, k), "final"),
}


def save_with_metadata(model, path):
    """As Ultralytics' exporter leaves it."""
    torch.onnx.export(model, (torch.rand(1, 3, *SIZE),), path, dynamo=False)
    metadata = {"task": "detect", "stride": "16", "imgsz": str(list(SIZE)), "names": str(dict(enumerate(LABELS)))}
    onnx.helper.set_model_props(graph := onnx.load(path), metadata | {"version": "8.3.0"})
    onnx.save(graph, path)


def photo(seed, height, width):
    cells = np.random.default_rng(seed).integers(0, 256, (23, 29, 3), np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST)


def own_answer(model, image, resize=Image.Image.resize, threshold=0.25, iou=None):
    """Letterbox, call, suppress and scale back: each box as its label, score and corners."""
    ratio = min(SIZE[0] / image.height, SIZE[1] / image.width)
    width, height = max(1, round(image.width * ratio)), max(1, round(image.height * ratio))
    left, top = round((SIZE[1] - width) / 2 - 0.1), round((SIZE[0] - height) / 2 - 0.1)
    canvas = np.full((*SIZE, 3), 114, np.uint8)
    canvas[top : top + height, left : left + width] = resize(image, (width, height), Image.Resampling.BILINEAR)
    with torch.no_grad():
        _, corners, objectness, logits = model.parts(torch.from_numpy(canvas).permute(2, 0, 1)[None] / 255)
    reading = FORMS[model.form][1]
    probabilities = with_background(logits).softmax(-1)[..., 1:] if reading == "softmax" else logits.sigmoid()
    scores, classes = (probabilities * (objectness if reading == "objectness" else 1)).max(-1)
    if reading == "final":
        corners, scores, classes = best(corners, logits)
    corners, scores, classes = (each[scores > threshold].tolist() for each in (corners, scores, classes))
    limit = iou or {"final": 1, "objectness": 0.45}.get(reading, 0.7)
    back = ((np.reshape(corners, (-1, 4)) - [left, top] * 2) / ratio).clip(0, image.size * 2)
    return [(LABELS[classes[n]], scores[n], back[n]) for n in greedy_suppression(corners, scores, classes, limit)]


def assert_same_boxes(found, wanted):
    """Boxes in the padding may have the very same score, so both are put in one order."""
    ours = [(each["label"], each["score"], np.array(list(each["box"].values()))) for each in found]
    assert [each[1] for each in ours] == sorted((each[1] for each in ours), reverse=True)
    assert len(ours) == len(wanted)
    for label, score, box in wanted:
        assert any(label == own[0] and abs(score - own[1]) < 1e-4 and abs(box - own[2]).max() < 0.02 for own in ours)
