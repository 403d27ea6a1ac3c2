"""A small detector with PaddleDetection's three inputs, and random weights.

modelport export examples/paddle_detector.py --to paddle,onnx -o out/detector
"""

import numpy as np
import paddle
from paddle import nn


class Detector(nn.Layer):
    def __init__(self, classes: int) -> None:
        super().__init__()
        steps = ((3, 16), (16, 32), (32, 32))
        self.backbone = nn.Sequential(*(nn.Sequential(nn.Conv2D(*step, 3, 2, 1), nn.ReLU()) for step in steps))
        self.head = nn.Conv2D(32, 4 + classes, 1)

    def forward(self, inputs: dict[str, paddle.Tensor]) -> dict[str, paddle.Tensor]:
        cells = nn.functional.sigmoid(self.head(self.backbone(inputs["image"]))).flatten(2).transpose([0, 2, 1])
        original = inputs["im_shape"] / inputs["scale_factor"]
        return {"bbox": cells[:, :, :4] * paddle.concat([original, original], 1).unsqueeze(1), "score": cells[:, :, 4:]}


def get_model(classes: int = 3) -> nn.Layer:
    return Detector(classes)


def get_samples(count: int = 40) -> list[dict[str, np.ndarray]]:
    """Blocks of colour stand in for images. Give real ones with --samples, as .npz files with these keys."""
    random, size = np.random.default_rng(0), np.full((4, 2), 64, np.float32)
    images = random.random((count, 4, 3, 8, 8), np.float32).repeat(8, 3).repeat(8, 4)
    return [{"image": each, "im_shape": size, "scale_factor": size / int(random.integers(100, 600))} for each in images]
