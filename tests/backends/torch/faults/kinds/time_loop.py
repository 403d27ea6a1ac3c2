"""Python loops whose count follows the input."""

import torch
from torch import nn

from tests.backends.torch.faults.kinds.fault import fault, noise


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 8)

    def forward(self, x):
        decay = self.gate(x).sigmoid()
        h = torch.zeros_like(x[:, 0])
        y = torch.zeros_like(x)
        for t in range(x.size(1)):
            h = decay[:, t] * h + x[:, t]
            y[:, t] = h
        return y


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class UnboundLstm(nn.Module):
    """An LSTM cell runs over unbind and every step is kept."""

    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(8, 5)

    def forward(self, x):
        h = x.new_zeros(x.size(0), 5)
        c = torch.zeros_like(h)
        steps = []
        for frame in x.unbind(1):
            h, c = self.cell(frame, (h, c))
            steps.append(h)
        return torch.stack(steps, 1)


@fault(
    samples=noise((1, 4, 2, 5, 6), (1, 7, 2, 5, 6), (1, 3, 2, 5, 6)),
    checks=noise((2, 1, 2, 5, 6), (1, 19, 2, 5, 6), (3, 5, 2, 5, 6)),
)
class VideoMemory(nn.Module):
    """A convolutional state is carried over video frames."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 2, 3, padding=1)

    def forward(self, x):
        memory = torch.zeros_like(x[:, 0])
        for t in range(x.size(1)):
            memory = self.conv(torch.cat((x[:, t], memory), 1)).tanh()
        return memory


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class SelectiveScan(nn.Module):
    """A submodule writes a scan into its output step by step."""

    def __init__(self):
        super().__init__()
        self.scan = Scan()
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.scan(x))


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class StreamingChunks(nn.Module):
    """A while loop takes four frames at a time."""

    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(8, 8)

    def forward(self, x):
        start = 0
        state = torch.zeros_like(x[:, 0])
        while start < x.size(1):
            state = torch.tanh(self.proj(state) + x[:, start : start + 4].mean(1))
            start += 4
        return state


@fault(samples=noise((1, 12, 8), (1, 6, 8), (1, 19, 8)), checks=noise((2, 1, 8), (3, 9, 8), (1, 90, 8)))
class BackwardPass(nn.Module):
    """A reversed loop with a closure, which TorchScript cannot compile."""

    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(8, 5)

    def forward(self, x):
        def step(frame, state):
            return self.cell(frame, state)

        state = None
        for t in reversed(range(x.shape[1])):
            state = step(x[:, t], state)
        return state
