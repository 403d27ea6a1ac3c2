"""Ultralytics' networks, from their ONNX files and as modules: `predict` against Ultralytics' own, on any shape.

python benchmarks/detectors.py DATA [--only WORD ...]

It needs ultralytics. The weights are random, with the statistics of real images, and give dozens of boxes an image.
"""

import argparse
import os
import random
import time
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}

import numpy as np
import torch
from PIL import Image, ImageOps

import modelport

SIZE = 320
# The network, and the options of its export. None is the module itself.
CASES = {
    "yolov8n": ("yolov8n", {}),
    "yolov8n module": ("yolov8n", None),
    "yolo11n dynamic": ("yolo11n", {"dynamic": True}),
    "yolo11n with NMS": ("yolo11n", {"nms": True}),
    "yolov5n oblong": ("yolov5n", {"imgsz": (192, SIZE), "batch": 2}),
    "yolov10n end to end": ("yolov10n", {"nms": False}),
    "yolo26n": ("yolo26n", {}),
    "yolo26n module": ("yolo26n", None),
    "yolo11n-seg": ("yolo11n-seg", {}),
    "yolo11n-pose": ("yolo11n-pose", {}),
}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with images/")
    parser.add_argument("--only", nargs="+", default=[""], help="the cases with one of these words in their names")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks/detectors"))
    return parser.parse_args()


def photos(data, count, seed):
    chance = random.Random(seed)
    files = chance.sample(sorted((data / "images").glob("*.jpg")), count)
    return [Image.open(file).convert("RGB").resize([round(2 ** chance.uniform(6, 11)) for _ in "wh"]) for file in files]


def open_yolo(name):
    import ultralytics

    return ultralytics.YOLO(name)


def seeded(name, data):
    """Fresh weights give no box at all. Here one place in thirty has a class over the usual threshold."""
    torch.manual_seed(0)
    yolo = open_yolo(f"{name}.yaml")
    network, head = yolo.model.train(), yolo.model.model[-1]
    padded = (ImageOps.pad(each, (SIZE, SIZE), color=(114,) * 3) for each in photos(data, 24, 0))
    pixels = torch.stack([torch.tensor(np.array(each)) for each in padded])
    for layer in (each for each in network.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        layer.momentum = 1
        layer.weight.data.fill_(0.3)  # Or so deep a random network would blow up, and its scores tie at 1.
        layer.bias.data.fill_(1)

    def spread(layer, _, logits):
        layer.weight.data *= (gain := 0.4 / (logits - layer.bias[:, None, None]).std())
        layer.bias.data[:] = -1.1 - (gain * (logits - layer.bias[:, None, None])).amax(1).quantile(0.97)

    last = [branch[-1] for name, part in head.named_children() if name.endswith("cv3") for branch in part]
    hooks = [layer.register_forward_hook(spread) for layer in last]
    with torch.no_grad():
        network(pixels.permute(0, 3, 1, 2) / 255)
    for hook in hooks:
        hook.remove()
    network.eval()
    return yolo


def both(name, network, options, arguments):
    """Our model, and a function that gives Ultralytics' boxes for an image."""
    yolo, bundle = seeded(network, arguments.data), arguments.work / name.replace(" ", "-")
    if options is None:
        picture = {"size": (SIZE, SIZE), "resample": "opencv", "letterbox": {"per_axis": True}}
        task = {"name": "detect", "labels": list(yolo.names.values()), "picture": picture}
        (samples := arguments.work / "samples").mkdir(exist_ok=True)
        for number, image in enumerate(photos(arguments.data, 3, 1)):
            image.save(samples / f"{number}.png")
        report = modelport.export(yolo.model, samples, bundle, task=task, static=["all"], force=True, budget=1)
        own = {"imgsz": SIZE, "rect": False}
    else:
        file = Path(yolo.export(format="onnx", simplify=False, **{"imgsz": SIZE} | options))
        file = file.replace(bundle.with_suffix(".onnx"))
        report = modelport.export(file, None, bundle, force=True, budget=1)
        yolo, own = open_yolo(file), {"imgsz": SIZE}
    print(*(f"  {name}: {warning}\n" for warning in report.warnings), sep="", end="")
    rows = (options or {}).get("batch", 1)
    return modelport.load(bundle), lambda image: yolo.predict([image] * rows, **own)[0]


def gaps(found, result):
    """For each of their boxes, the pixels to our nearest of its label and score."""
    for *corners, score, number in result.boxes.data.tolist():
        alike = [each for each in found if each["label"] == result.names[number] and abs(each["score"] - score) < 1e-3]
        yield min((np.abs(np.subtract([*each["box"].values()], corners)).max() for each in alike), default=np.inf)


def main(arguments):
    arguments.work.mkdir(parents=True, exist_ok=True)
    print(
        "| model | their boxes | our boxes | matched within 0.5 px | largest gap of those | speed |\n"
        + "|---" * 6
        + "|"
    )
    for name, case in CASES.items():
        if not any(word in name for word in arguments.only):
            continue
        try:
            ours, theirs = both(name, *case, arguments)
        except modelport.ModelportError as error:
            print(f"| {name} | failed: {error} |", flush=True)
            continue
        images, answers, seconds = photos(arguments.data, 20, name), [], []
        for predict in (ours.predict, theirs):
            predict(images[0])
            started = time.perf_counter()
            answers.append([predict(image) for image in images])
            seconds.append(time.perf_counter() - started)
        found = np.array([gap for pair in zip(*answers, strict=True) for gap in gaps(*pair)])
        near, count = found[found < 0.5], sum(map(len, answers[0]))
        row = name, len(found), count, len(near), f"{near.max(initial=0):.3f} px", f"{seconds[1] / seconds[0]:.2f}×"
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main(parse_arguments())
