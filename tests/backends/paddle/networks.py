"""Model files for the Paddle tests. Only subprocesses import this, since Paddle crashes after TensorFlow."""

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional


def images(count, size=32, batch=8, seed=0):
    """Smooth blobs of colour, which differ from one another as images do."""
    coarse = np.random.default_rng(seed).standard_normal((count, batch, 3, 4, 4)).astype("float32")
    return list(coarse.repeat(size // 4, 3).repeat(size // 4, 4))


class Detector(nn.Layer):
    """It takes PaddleDetection's three inputs, and gives boxes in the original image's pixels."""

    def __init__(self, squash=functional.sigmoid):
        super().__init__()
        self.squash = squash
        self.stem = nn.Sequential(nn.Conv2D(3, 16, 3, 2, 1), nn.BatchNorm2D(16), nn.Hardswish())
        self.down = nn.Sequential(nn.Conv2D(16, 16, 3, 2, 1, groups=16), nn.ReLU6(), nn.Conv2D(16, 16, 1), nn.Swish())
        self.head = nn.Conv2D(32, 7, 1)

    def forward(self, inputs):
        near = self.stem(inputs["image"])
        far = functional.interpolate(self.down(near), scale_factor=2)
        cells = self.head(paddle.concat([near, far], 1)).flatten(2).transpose([0, 2, 1])
        boxes = functional.hardsigmoid(cells[:, :, :4])
        if "im_shape" in inputs:
            original = inputs["im_shape"] / inputs["scale_factor"]
            boxes = boxes * paddle.concat([original, original], 1).unsqueeze(1)
        return {"bbox": boxes, "score": self.squash(cells[:, :, 4:])}


class Assorted(nn.Layer):
    """Most of the operators that vision and text models use, with sizes that are computed at run time."""

    def __init__(self):
        super().__init__()
        self.embed, self.block = nn.Embedding(10, 16), nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")
        self.lstm, self.gru = nn.LSTM(16, 8, 2, "bidirect"), nn.GRU(16, 4)
        self.up = nn.Sequential(nn.Conv2DTranspose(3, 3, 2, 2), nn.GroupNorm(1, 3), nn.PReLU(), nn.InstanceNorm2D(3))

    def forward(self, x, ids):
        y = self.up(x)
        a, b, c = paddle.split(y, 3, 1)
        u, v = paddle.split(y, [1, 2], 1)
        return [
            self.block(self.embed(ids)), functional.max_pool2d(a, 3, 2, 1), functional.adaptive_avg_pool2d(b, 2),
            functional.leaky_relu(c), functional.pad(u, [1, 1, 1, 1]), functional.silu(y), functional.log_softmax(y),
            functional.interpolate(v, size=[9, 9], mode="bilinear"), functional.interpolate(v, paddle.shape(x)[2:]),
            y.abs().mean([2, 3]), y.sum(1), y.max(), y.argmax(1), y.clip(0, 1), y.reshape([x.shape[0], -1]), y**2,
            paddle.stack([a, b]), y.topk(2)[0], y.tile([1, 2, 1, 1]), a.expand([-1, 3, -1, -1]), y[:, ::2],
            paddle.where(y > 0, y, -y), paddle.maximum(a, b), paddle.arange(x.shape[0]), paddle.ones_like(a),
            paddle.zeros([x.shape[0], 2]), y.cumsum(1), paddle.to_tensor([1.0, 2.0]) + y.exp().mean(),
            self.gru(self.lstm(self.embed(ids))[0]),
        ]  # fmt: skip


class Touchy(nn.Layer):
    """One channel after the second layer is far louder than the rest, and the third layer ignores it."""

    def __init__(self):
        super().__init__()
        paddle.seed(0)
        self.layers = nn.Sequential(*(nn.Conv2D(inputs, 16, 1) for inputs in (3, 16, 16, 16)), nn.Conv2D(16, 32, 1))
        self.layers[1].bias.set_value(3000 * np.eye(16, dtype="float32")[0])
        self.layers[2].weight.set_value(self.layers[2].weight.numpy() * (np.arange(16) > 0)[:, None, None])

    def forward(self, x):
        return {"features": self.layers(x)}


class Limiter(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(8, 4), nn.Dropout(0.5)

    def forward(self, x):
        if x.abs().max() > 20:
            x = x / x.abs().max()
        return self.dropout(self.linear(x)), x


class Noisy(nn.Layer):
    def forward(self, x):
        return x + paddle.rand(x.shape)


def coloured(count, seed=0):
    """Each batch has a red, a green and a blue image, twice."""
    colours = np.tile(3 * np.eye(3, dtype="float32") - 1, (2, 1))[:, :, None, None]
    return [colours + each / 4 for each in images(count, batch=6, seed=seed)]


def telling_colours(network):
    """Random weights decide nothing, and so cannot be judged in int8. This head picks the nearest colour's features."""
    network.eval()
    head, network.fc = network.fc, nn.Identity()
    centres = network(paddle.to_tensor(np.concatenate(coloured(4, seed=1)))).numpy().reshape(8, 3, -1).mean(0)
    directions = np.linalg.pinv((centres - centres.mean(0)).astype("float64"), rcond=1e-3).astype("float32")
    head.weight.set_value(8 * directions)
    head.bias.set_value(-8 * centres.mean(0) @ directions)
    network.fc = nn.Sequential(head, nn.Softmax())
    return network


def get_model(kind="mobilenet", colours: bool = False):
    if kind in ("mobilenet", "resnet"):
        paddle.seed(0)
        models, classes = paddle.vision.models, 3 if colours else 10
        network = (
            models.resnet18(num_classes=classes)
            if kind == "resnet"
            else models.mobilenet_v1(scale=0.25, num_classes=classes)
        )
        return telling_colours(network) if colours else network
    return {"detector": Detector, "assorted": Assorted, "limiter": Limiter, "noisy": Noisy, "touchy": Touchy}[kind]()


def get_samples(kind="mobilenet", colours: bool = False):
    if kind in ("limiter", "noisy"):
        return [np.random.randn(2, length, 8).astype("float32") for length in (5, 9)]
    if kind == "assorted":
        return [(each, np.random.randint(0, 10, (2, 5 + n))) for n, each in enumerate(images(2, 8, 2))]
    if kind != "detector":
        return coloured(24) if colours else images(24)
    sizes = np.full((8, 2), 32, "float32")
    return [{"image": each, "im_shape": sizes, "scale_factor": sizes / (20 + n)} for n, each in enumerate(images(24))]
