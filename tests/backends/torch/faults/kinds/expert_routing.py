"""Work that is skipped when no row of the example asks for it."""

import torch
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, noise


class Switch(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 6)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, x):
        weight, route = self.gate(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            rows = (route == i).nonzero().squeeze(1)
            if rows.size(0) > 0:
                y = y.index_copy(0, rows, expert(x.index_select(0, rows)))
        return y * weight.unsqueeze(1)


@fault(samples=noise((2, 8), (1, 8), (3, 8)), checks=noise((1, 8), (7, 8), (60, 8), scale=2))
class TopTwo(nn.Module):
    """Each row goes to two experts, and idle experts are skipped."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 6)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, x):
        logits, picks = self.gate(x).topk(2, -1)
        weights = logits.softmax(-1)
        y = torch.zeros_like(x)
        for i, expert in enumerate(self.experts):
            rows, slots = torch.where(picks == i)
            if rows.numel() == 0:
                continue
            y.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return y


@fault(samples=noise((1, 2, 8), (1, 3, 8), (1, 1, 8)), checks=noise((1, 1, 8), (2, 5, 8), (3, 20, 8), scale=2))
class TokenRouting(nn.Module):
    """Tokens of a batch of sequences are routed by a counted mask."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 6)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, x):
        route = self.gate(x).argmax(-1)
        y = x.clone()
        for i, expert in enumerate(self.experts):
            mine = route.eq(i)
            if mine.sum() > 0:
                y[mine] = expert(x[mine]).tanh()
        return y


@fault(samples=noise((1, 2, 8), (1, 3, 8), (1, 1, 8)), checks=noise((1, 1, 8), (2, 5, 8), (3, 20, 8), scale=2))
class SwitchBlock(nn.Module):
    """A routed submodule in a residual block."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.switch = Switch()

    def forward(self, x):
        return x + self.switch(self.norm(x).flatten(0, 1)).view_as(x)


@fault(samples=noise((2, 8), (1, 8), (3, 8)), checks=noise((1, 8), (7, 8), (60, 8), scale=2))
class UsedExperts(nn.Module):
    """The loop runs over the experts that were chosen."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 6)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, x):
        route = self.gate(x).argmax(-1)
        y = torch.zeros_like(x)
        for i in route.unique().tolist():
            y[route == i] = self.experts[i](x[route == i])
        return y


@fault(samples=noise((2, 8), (1, 8), (3, 8)), checks=noise((1, 8), (7, 8), (60, 8), scale=2))
class SortedDispatch(nn.Module):
    """Rows are sorted by expert and split by counts read into Python."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 6)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, x):
        route = self.gate(x).argmax(-1)
        order = route.argsort()
        groups = x[order].split(torch.bincount(route, minlength=6).tolist())
        y = torch.cat([expert(group) for expert, group in zip(self.experts, groups, strict=True) if len(group)])
        return y[order.argsort()]
