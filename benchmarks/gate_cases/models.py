"""Tiny seeded models that vary as users' do: in their inputs, and in their outputs' layouts, scales and meanings."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

WIDTH, VOCABULARY = 12, 50
INPUTS = ("table", "sequence", "masked", "tokens", "image", "accounts")
KINDS = ("values", "values", "values", "logits", "probabilities", "labels", "scores", "embedding", "classes", "flags")
NAMES = {"logits": "logits", "embedding": "embedding"}


@dataclass(frozen=True)
class Head:
    """One output. Its `channels` lie along `axis`, or in a 3 by 4 table if that is None."""

    name: str
    kind: str
    channels: int
    axis: int | None
    per_position: bool
    scales: np.ndarray
    offsets: np.ndarray
    fill: float
    dtype: torch.dtype


def draw_head(random, number, inputs, has_ties):
    kind = str(random.choice(KINDS + ("top",) * has_ties))
    per_position = inputs not in ("table", "accounts") and kind not in ("embedding", "top") and random.random() < 0.5
    channels = int(random.choice({"embedding": (32, 96), "values": (1, 2, 5, 12, 40)}.get(kind, (3, 6, 20))))
    axis = 1 if per_position and kind == "values" and random.random() < 0.4 else -1
    if kind == "values" and channels == 12 and not per_position:
        axis = None
    scales, offsets = np.full(channels, 3.0), np.zeros(channels)
    if kind == "values":
        is_mixed = random.random() < 0.7
        scales = 10 ** random.uniform(-4, 6, channels if is_mixed else 1) * np.ones(channels)
        offsets = scales * random.choice((0, 0, 5, 40)) * random.choice((-1, 1), channels)
    fill = float(random.choice((-100, -1e4, -1e9, torch.finfo(torch.float32).min)))
    dtype = torch.float64 if kind == "values" and random.random() < 0.1 else torch.float32
    name = NAMES[kind] + "_" * number if kind in NAMES and random.random() < 0.6 else f"y{number}"
    return Head(name, kind, channels, axis, per_position, scales, offsets, fill, dtype)


class Net(nn.Module):
    def __init__(self, inputs, heads, activation):
        super().__init__()
        self.inputs, self.heads = inputs, heads
        self.table = nn.Embedding(VOCABULARY, WIDTH)
        self.conv = nn.Conv2d(3, WIDTH, 3, padding=1)
        self.body = nn.Sequential(nn.Linear(WIDTH, 24), activation(), nn.Linear(24, 24), nn.LayerNorm(24))
        self.outputs = nn.ModuleList(nn.Linear(24, head.channels, bias=False) for head in heads)
        for number, head in enumerate(heads):
            self.register_buffer(f"scale{number}", torch.tensor(head.scales, dtype=torch.float32))
            self.register_buffer(f"offset{number}", torch.tensor(head.offsets, dtype=torch.float32))

    def forward(self, x, mask=None):
        if self.inputs in ("tokens", "accounts"):
            x = self.table(x % VOCABULARY if self.inputs == "accounts" else x)
        elif self.inputs == "image":
            x = self.conv(x).flatten(2).transpose(1, 2)
        hidden = self.body(3 * x)
        pooled = hidden if hidden.dim() == 2 else hidden[:, 0] + hidden.mean(1)
        return {
            head.name: self.finish(number, head, layer(hidden if head.per_position else pooled), mask)
            for number, (head, layer) in enumerate(zip(self.heads, self.outputs, strict=True))
        }

    def finish(self, number, head, raw, mask):
        y = raw * getattr(self, f"scale{number}") + getattr(self, f"offset{number}")
        if head.kind == "scores" and head.per_position and mask is not None:
            return y.masked_fill(mask[..., None] == 0, head.fill)
        if head.kind == "values":
            y = y.reshape(-1, 3, 4) if head.axis is None else y.transpose(1, 2) if head.axis == 1 else y
            return y.double() if head.dtype == torch.float64 else y
        if head.kind == "top":  # Every score under zero ties with the others.
            values, places = y.relu().topk(3)
            return torch.stack([values, places.to(values.dtype)], -1)
        if head.kind in ("probabilities", "labels"):
            return y.softmax(-1) if head.kind == "probabilities" else y.sigmoid()
        return y.argmax(-1) if head.kind == "classes" else y > 3 if head.kind == "flags" else y


def draw_model(random, has_ties):
    inputs = str(random.choice(INPUTS))
    heads = [draw_head(random, number, inputs, has_ties) for number in range(random.choice((1, 1, 2)))]
    torch.manual_seed(int(random.integers(2**31)))
    return Net(inputs, heads, (nn.ReLU, nn.GELU, nn.Tanh, nn.SiLU)[random.integers(4)]).eval()


def draw_inputs(random, kind, rows, length, gain=1.0, largest=90_000):
    if kind == "accounts":
        return {"x": random.integers(largest // 9, largest, rows)}
    if kind == "tokens":
        return {"x": random.integers(0, VOCABULARY, (rows, length))}
    shape = {"table": (rows, WIDTH), "image": (rows, 3, 2, length)}.get(kind, (rows, length, WIDTH))
    inputs = {"x": (gain * random.standard_normal(shape)).astype(np.float32)}
    if kind == "masked":
        lengths = random.integers((length + 1) // 2, length + 1, rows)
        inputs["mask"] = (np.arange(length) < lengths[:, None]).astype(np.int64)
    return inputs


def answer(model, inputs):
    """Of the model itself, or of a copy in double precision."""
    dtype = next(model.parameters()).dtype
    tensors = {name: torch.from_numpy(array.copy()) for name, array in inputs.items()}
    with torch.no_grad():
        outputs = model(
            **{name: each.to(dtype) if each.is_floating_point() else each for name, each in tensors.items()}
        )
    return {name: each.numpy() for name, each in outputs.items()}
