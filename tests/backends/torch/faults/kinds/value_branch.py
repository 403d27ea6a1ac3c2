"""Branches on values that no sample takes."""

from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, masked, noise


def to_unit_range(image):
    if image.max() > 20:
        return image / 255
    return image


@fault(samples=noise((1, 200), (1, 120), (1, 333)), checks=noise((1, 80), (2, 150), (1, 64), scale=(0, 1, 1e-5)))
class SilenceGate(nn.Module):
    """Silence returns early."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 3, 8, 4)

    def forward(self, x):
        if x.square().mean() < 1e-6:
            return x.new_zeros(x.size(0), 3)
        return self.conv(x.unsqueeze(1)).mean(2)


@fault(
    samples=noise((1, 3, 8, 10), (1, 3, 12, 7), (1, 3, 6, 9)),
    checks=noise((1, 3, 5, 6), (2, 3, 9, 4), (1, 3, 7, 13), scale=(100, 1, 50)),
)
class ByteImage(nn.Module):
    """A helper guesses the pixel range."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    def forward(self, x):
        return self.conv(to_unit_range(x))


@fault(samples=masked((5,), (10,), (7, 7)), checks=masked((9, 3), (1,), (2, 17, 11)))
class PaddingPresent(nn.Module):
    """The mask is used only when something is padded."""

    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 1)

    def forward(self, x, mask):
        scores = self.score(x).squeeze(-1)
        if not mask.all():
            scores = scores.masked_fill(~mask, -1e4)
        return (scores.softmax(1).unsqueeze(-1) * x).sum(1)


@fault(samples=noise((3, 8), (6, 8), (2, 8), scale=0.4), checks=noise((1, 8), (10, 8), (4, 8), scale=(30, 60, 0.1)))
class HalveUntilSafe(nn.Module):
    """A loop halves activations until they are in range."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 4)

    def forward(self, x):
        y = self.proj(x)
        while y.abs().max() > 8:
            y = y / 2
        return y


@fault(samples=noise((3, 8), (6, 8), (2, 8), scale=0.4), checks=noise((1, 8), (10, 8), (4, 8), scale=(30, 60, 0.1)))
class OutlierFallback(nn.Module):
    """A branch on item() picks a layer from a dict."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleDict({"usual": nn.Linear(8, 3), "outlier": nn.Linear(8, 3)})

    def forward(self, x):
        return self.heads["outlier" if x.norm(dim=-1).max().item() > 10 else "usual"](x)
