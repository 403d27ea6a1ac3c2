"""Models whose fault the tracer plants by itself: their code reads the input's contents, or runs in a hook."""

import importlib
import sys
import textwrap

import numpy as np
import torch
from torch import nn

# Each fills in a marker for missing values, which no sample holds.
FREEZING = {
    "branch": "if (x == MARKER).any():\n    x = torch.where(x == MARKER, 0.0, x)\nreturn x",
    "flag": "is_whole = bool((x != MARKER).all())\nreturn x if is_whole else torch.where(x == MARKER, 0.0, x)",
    "count": "count = int((x == MARKER).sum())\nreturn x + min(count, 1) * torch.where(x == MARKER, -x, 0.0)",
    "item": "share = (x == MARKER).float().max().item()\nreturn x - share * torch.where(x == MARKER, x, 0.0)",
    "selection": "if len(x[x == MARKER]):\n    x = torch.where(x == MARKER, 0.0, x)\nreturn x",
    "equal": "filled = torch.where(x == MARKER, 0.0, x)\nreturn x if torch.equal(x, filled) else filled",
    "numpy": "if (x.numpy() == MARKER).any():\n    x = torch.where(x == MARKER, 0.0, x)\nreturn x",
    "list": "if MARKER in x.flatten().tolist():\n    x = torch.where(x == MARKER, 0.0, x)\nreturn x",
}
HARMLESS = {
    "where": "return torch.where(x == MARKER, 0.0, x)",
    "check": "if x.isnan().any():\n    raise ValueError('NaN')\nreturn torch.where(x == MARKER, 0.0, x)",
    "assertion": "assert x.isfinite().all()\nreturn torch.where(x == MARKER, 0.0, x)",
    "size": "if x.shape[-1] != 6:\n    x = x[..., :6]\nreturn torch.where(x == MARKER, 0.0, x)",
}
PLACES = ("project", "site-packages")
CALLS = ("forward", "pre-hook", "closure")


class Tabular(nn.Module):
    def __init__(self, prepare, call):
        super().__init__()
        self.body, self.head, self.call, self.prepare = nn.Linear(6, 8), nn.Linear(8, 3), call, prepare
        self.caught = {"hidden": torch.zeros(1, 8)}
        if call == "pre-hook":
            self.body.register_forward_pre_hook(lambda module, inputs: prepare(*inputs))
        if call == "closure":
            self.body.register_forward_hook(lambda module, inputs, output: self.caught.update(hidden=output))

    def forward(self, x):
        hidden = self.body(x if self.call == "pre-hook" else self.prepare(x))
        return {"y": self.head((self.caught["hidden"] if self.call == "closure" else hidden).tanh())}


def draw_code_model(random, folder):
    """A description, the model, and the marker."""
    bodies = FREEZING if random.random() < 0.5 else HARMLESS
    form, place, call = (str(random.choice(list(each))) for each in (bodies, PLACES, CALLS))
    marker, name = float(random.choice((-999, -1, 9999, 255))), f"cleaning_{random.integers(2**62)}"
    (folder / place).mkdir(exist_ok=True)
    text = f"import torch\n\nMARKER = {marker}\n\n\ndef prepare(x):\n{textwrap.indent(bodies[form], '    ')}\n"
    (folder / place / f"{name}.py").write_text(text)
    sys.path.append(str(folder / place))
    importlib.invalidate_caches()
    torch.manual_seed(int(random.integers(2**31)))
    return f"{form} in {place}, by {call}", Tabular(importlib.import_module(name).prepare, call).eval(), marker


def with_markers(random, marker):
    x = random.standard_normal((16, 6)).astype(np.float32)
    x[random.random(x.shape) < 0.2] = marker
    return {"x": x}
