"""The task that an ONNX file states in the metadata that Ultralytics' exporter writes."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from modelport.runtime.core.signature import Signature

_LEFT_OUT = {"segment": "masks", "pose": "keypoints"}
_USUAL_SIZE = 640
_PER_AXIS_SINCE = [8, 4]


def stated_task(metadata: Mapping[str, str], signature: Signature, warnings: list[str]) -> dict[str, Any] | None:
    """A task description that does what Ultralytics' `predict` does. None for any other file."""
    if not {"names", "stride"} <= metadata.keys() or [len(spec.shape) for spec in signature.inputs] != [4]:
        return None
    kind = metadata.get("task", "detect")
    if kind not in ("detect", "classify", *_LEFT_OUT):
        warnings.append(
            f'modelport has no task for Ultralytics\' "{kind[:40]}". The bundle takes and gives tensors only.'
        )
        return None
    try:
        task = _described(metadata, kind, signature)
    except (ValueError, SyntaxError, TypeError, KeyError, AttributeError, RecursionError):
        warnings.append("The file's names, stride or imgsz cannot be read. The bundle takes and gives tensors only.")
        return None
    if kind in _LEFT_OUT:
        warnings.append(f"predict gives this model's boxes, and not its {_LEFT_OUT[kind]}. Call the model for those.")
    return task


def _described(metadata: Mapping[str, str], kind: str, signature: Signature) -> dict[str, Any]:
    names = ast.literal_eval(metadata["names"])
    labels = [str(names[number]) for number in range(len(names))]
    _, channels, *sides = signature.inputs[0].shape
    is_fixed = all(isinstance(side, int) for side in sides)
    stated = sides if is_fixed else ast.literal_eval(metadata.get("imgsz", str(_USUAL_SIZE)))
    height, width = (stated, stated) if isinstance(stated, int) else map(int, stated)
    picture: dict[str, Any] = {"size": (height, width), "channels": "L" if channels == 1 else "RGB"}
    if kind == "classify":
        cropping = {"size": None, "short": height} if height == width else {}
        picture |= cropping | {"crop": (height, width), "rounds_crop": True}
        return {"name": "classify", "labels": labels, "scores": "none", "picture": picture}

    picture["resample"] = "opencv"
    boxes: dict[str, Any]
    if re.search("rt-?detr", metadata.get("head", metadata.get("description", "")), re.IGNORECASE):
        boxes = {"format": "cxcywh", "normalized": True, "iou": 1}
    else:
        version = [int(part) for part in re.findall(r"\d+", metadata.get("version", ""))[:2]]
        stride = None if is_fixed or "task" not in metadata else int(metadata["stride"])
        picture["letterbox"] = {"stride": stride, "per_axis": version >= _PER_AXIS_SINCE}
        boxes = _yolo_boxes(metadata, kind)
    first = signature.outputs[0].name
    return {
        "name": "detect",
        "labels": labels,
        "outputs": [first],
        "scores": "none",
        "picture": picture,
        "boxes": boxes,
    }


def _yolo_boxes(metadata: Mapping[str, str], kind: str) -> dict[str, Any]:
    """A file that does not say whether its boxes are final leaves that to its outputs' values."""
    is_final = metadata.get("end2end") == "True" or ast.literal_eval(metadata.get("args", "{}")).get("nms")
    rest = ["rest"] if kind in _LEFT_OUT else []
    if is_final:
        return {"columns": ["box", "score", "class", *rest], "format": "xyxy", "normalized": False}
    if rest or "end2end" in metadata:
        return {"columns": ["box", "scores", *rest], "format": "cxcywh", "normalized": False}
    return {"normalized": False}
