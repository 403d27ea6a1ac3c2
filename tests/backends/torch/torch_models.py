"""Small PyTorch models of the kinds that people ship, each with samples, and with inputs that only come later."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization


@dataclass(frozen=True)
class Everyday:
    """`make(rows, length)` gives the inputs of one call."""

    kind: str
    build: Callable
    make: Callable
    sampled: tuple = ((1, 9), (2, 14), (1, 20))
    later: tuple = ((1, 4), (3, 7), (2, 41))

    def model(self):
        torch.manual_seed(0)
        return self.build().eval()

    def samples(self):
        torch.manual_seed(1)
        return [self.make(*sizes) for sizes in self.sampled]

    def checks(self):
        torch.manual_seed(2)
        return [self.make(*sizes) for sizes in self.later]


MODELS: dict[str, Everyday] = {}


def frames(rows, length):
    return {"x": torch.randn(rows, length, 6)}


def images(rows, length):
    return {"x": torch.randn(rows, 3, length + 4, length + 7)}


def everyday(kind, make=frames, **sizes):
    def register(build):
        MODELS[build.__name__] = Everyday(kind, build, make, **sizes)
        return build

    return register


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 6)


@everyday("noise")
class Reparameterised(Headed):
    def forward(self, x):
        return torch.distributions.Normal(self.head(x), F.softplus(x) + 0.1).rsample()


@everyday("noise", sampled=((1, 9), (1, 14)), later=((1, 30),))
class NoisyDurations(Headed):
    def forward(self, x):
        durations = (x[0, :, 0] * 0.1 + 0.3 * torch.randn(x.shape[1])).clamp(-1, 1).exp().ceil().long()
        y = self.head(x).repeat_interleave(durations, 1)
        return (y + 0.5 * torch.randn_like(y)).mean(1)


@everyday("noise")
class AlwaysDropping(Headed):
    def forward(self, x):
        return self.head(F.dropout(x, 0.5, training=True))


@everyday("noise")
class Dithered(Headed):
    def forward(self, x):
        return self.head(x + torch.empty_like(x).uniform_(-0.5, 0.5) + torch.rand(x.shape[0], 1, 6))


CHUNKS = {"sampled": ((1, 4),) * 5, "later": ((1, 4),) * 12}


@everyday("state", **CHUNKS)
class RemembersHidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.hidden = nn.LSTM(6, 5, batch_first=True), None

    def forward(self, x):
        y, self.hidden = self.rnn(x, self.hidden)
        return y


@everyday("state", **CHUNKS)
class RunningMean(Headed):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(6))
        self.calls = 0

    def forward(self, x):
        self.total.add_(x.mean((0, 1)))
        self.calls += 1
        return self.head(x - self.total / self.calls)


class CausalConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.tail = nn.Conv1d(6, 6, 3), torch.zeros(1, 6, 2)

    def forward(self, x):
        x = torch.cat([self.tail, x], 2)
        self.tail = x[:, :, -2:]
        return self.conv(x).tanh()


@everyday("state", sampled=((1, 4), (1, 6), (1, 3), (1, 4)), later=((1, 2), (1, 9), (1, 1), (1, 5)))
class CausalStack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(CausalConv(), CausalConv())

    def forward(self, x):
        return {"y": self.layers(x.transpose(1, 2))}


@everyday("state", lambda rows, length: {"x": torch.randn(rows, 6, length)}, **CHUNKS)
def scripted_tail():
    return torch.jit.script(CausalConv())


def _masked_or_not(rows, length):
    extra = {"mask": torch.rand(rows, length) < 0.8} if length % 2 else {}
    return frames(rows, length) | extra | ({"bias": torch.randn(rows, 6)} if length in (20, 7, 4) else {})


@everyday("inputs", _masked_or_not, sampled=((1, 9), (2, 14), (2, 11), (1, 20)), later=((1, 4), (3, 13), (2, 6)))
class TwoOptions(Headed):
    def forward(self, x, mask=None, bias=None):
        y = self.head(x) if mask is None else self.head(x) * mask[..., None]
        return y.sum(1) if bias is None else y.sum(1) + bias


@everyday(
    "inputs", lambda rows, length: frames(rows, length) | {"prompt": torch.randn(rows, 3, 6) if length % 2 else None}
)
class NoneGiven(Headed):
    def forward(self, x, prompt):
        return self.head(x if prompt is None else torch.cat([prompt, x], 1))


def _clips(rows, length):
    return {"clips": [torch.randn(length + 2 * number, 6) for number in range(rows)]}


LISTS = {"later": ((1, 4), (3, 7), (5, 11))}


@everyday("inputs", _clips, **LISTS)
class PoolsEachClip(Headed):
    def forward(self, clips):
        return torch.stack([self.head(clip).mean(0) for clip in clips])


@everyday("inputs", _clips, **LISTS)
class TagsEachClip(Headed):
    def forward(self, clips):
        return {"scores": [self.head(clip) for clip in clips], "peaks": [clip.argmax(0) for clip in clips]}


@everyday("inputs", lambda rows, length: {"views": [torch.randn(length, 6) for _ in range(rows)]}, **LISTS)
class FusesViews(Headed):
    def forward(self, views):
        return self.head(torch.stack(views).softmax(0).amax(0))


@everyday("inputs", _clips, **LISTS)
class JoinsClips(Headed):
    def forward(self, clips):
        return self.head(torch.cat(clips)).cumsum(0)


def _integers(dtype, low, high):
    return lambda rows, length: {"x": torch.randint(low, high, (rows, length, 6)).to(dtype)}


@everyday("types", _integers(torch.int16, -30000, 30000))
class SixteenBitAudio(Headed):
    def forward(self, x):
        return self.head(x.float() / 32768)


@everyday("types", _integers(torch.uint16, 0, 65535))
class DepthMap(Headed):
    def forward(self, x):
        return self.head(x.float() / 1000)


@everyday("types", _integers(torch.uint8, 0, 256))
class BytesInAndOut(Headed):
    def forward(self, x):
        return torch.where(x > 100, x // 2, 255 - x).flip(1)


@everyday("types", lambda rows, length: {"x": torch.randn(rows, length, 6, dtype=torch.float64)})
class DoubleRecurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm = nn.GRU(6, 5, batch_first=True).double(), nn.LayerNorm(5).double()

    def forward(self, x):
        return F.softplus(self.norm(self.rnn(x)[0])).erf()


class Stubbed(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.leave = quantization.QuantStub(), quantization.DeQuantStub()
        self.conv, self.norm, self.relu = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU()
        self.skip, self.head = nn.quantized.FloatFunctional(), nn.Linear(3, 4)

    def forward(self, x):
        x = self.enter(x)
        x = self.skip.add(x, self.relu(self.norm(self.conv(x))))
        return self.leave(self.head(F.adaptive_avg_pool2d(F.max_pool2d(x, 2), 1).flatten(1)))


@everyday("quantized", images)
def trained_with_fake_quantizers():
    net = quantization.fuse_modules_qat(Stubbed().train(), [["conv", "norm", "relu"]])
    net.qconfig = quantization.get_default_qat_qconfig("x86", version=0)
    net = quantization.prepare_qat(net)
    for _ in range(4):
        net(torch.randn(4, 3, 12, 12))
    return net.apply(quantization.disable_observer)


@everyday("quantized", images)
def converted_after_training():
    return quantization.convert(trained_with_fake_quantizers().eval())


class Tagger(Headed):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(6, 3, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


@everyday("quantized")
def dynamic_lstm():
    return quantization.quantize_dynamic(Tagger().eval(), {nn.LSTM, nn.Linear})


@everyday("quantized")
def dynamic_by_channel():
    return quantization.quantize_dynamic(Tagger().eval(), {nn.Linear: quantization.per_channel_dynamic_qconfig})


@everyday("operators")
class RidgeRegression(Headed):
    def forward(self, x):
        return torch.linalg.solve(x.mT @ x + torch.eye(6), x.mT @ self.head(x))


@everyday("operators")
class GaussianProcess(Headed):
    def forward(self, x):
        kernel = (x.tanh() @ x.tanh().mT) / 6 + torch.eye(48)[: x.shape[1], : x.shape[1]]
        lower = torch.linalg.cholesky(kernel)
        return torch.cholesky_solve(self.head(x), lower), torch.logdet(kernel)


@everyday("operators")
class PitchBuckets(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)
        self.register_buffer("edges", torch.linspace(-2, 2, 8))

    def forward(self, x):
        return self.table(torch.bucketize(x, self.edges, right=True))


@everyday("operators")
class InverseCdf(Headed):
    def forward(self, x):
        cdf = x[..., 0].sigmoid().cumsum(1)
        return torch.searchsorted(cdf, x[..., 1].abs().contiguous(), side="right")


@everyday("operators")
class RobustSummary(Headed):
    def forward(self, x):
        levels = torch.quantile(x, torch.tensor([0.1, 0.9]), dim=1)
        return self.head(levels) + x.median() + x.kthvalue(2, dim=1).values


@everyday("operators")
class Histogram(Headed):
    def forward(self, x):
        return self.head(torch.histc(x, bins=6, min=-2, max=2) / x.numel())


@everyday("operators")
class Drawdown(Headed):
    def forward(self, x):
        return self.head(x.cummax(1).values - x) + x.logcumsumexp(1) + x.sigmoid().cumprod(1)


@everyday("operators")
class CountLikelihood(Headed):
    def forward(self, x):
        rate = F.softplus(self.head(x)) + 0.1
        return torch.lgamma(rate + 1) - torch.digamma(rate) + torch.erfinv(0.9 * x.tanh())


@everyday("operators", images)
class SpatialTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.pose = nn.Linear(3, 6)

    def forward(self, x):
        theta = torch.eye(2, 3) + 0.1 * self.pose(x.mean((2, 3))).tanh().view(-1, 2, 3)
        return F.grid_sample(x, F.affine_grid(theta, x.size(), align_corners=True), align_corners=True)


@everyday("gradients")
class Saliency(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(6, 8, 3, padding=1), nn.SiLU(), nn.Conv1d(8, 1, 1))

    @torch.enable_grad()
    def forward(self, x):
        x = x.clone().requires_grad_(True)
        score = self.body(x.transpose(1, 2)).square().mean()
        return torch.autograd.grad(score, x)[0].abs()


@everyday("gradients")
class Curvature(Headed):
    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(self.head(x).tanh().sum(), x, create_graph=True)
            return torch.autograd.grad(slope.sum(), x)[0]


@everyday("loops", sampled=((1, 9), (1, 14), (2, 20)))
class KeepsBestRows(Headed):
    def forward(self, x):
        kept = []
        for rows in self.head(x):
            rows = rows[rows[:, 0] > 0][:3]
            kept.append(F.pad(rows, (0, 0, 0, 3 - rows.shape[0])))
        return torch.stack(kept)


@everyday("loops", sampled=((1, 9), (1, 14), (1, 20)))
class CountsByRow(Headed):
    def forward(self, x):
        counts, totals = torch.zeros(x.shape[0], dtype=torch.int64), torch.zeros(x.shape[0], 6)
        for row in range(x.shape[0]):
            loud = x[row][x[row].norm(dim=1) > 2]
            counts[row] = loud.shape[0]
            totals[row] = self.head(loud).sum(0)
        return counts, totals


@everyday("values")
class LogOfGate(Headed):
    def forward(self, x):
        return (self.head(x).sigmoid() + 1e-30).log()


def _with_gaps(rows, length):
    x = torch.randn(rows, length, 6)
    return {"x": x if length in (9, 14, 20) else x.masked_fill(torch.rand(x.shape) < 0.1, torch.nan)}


@everyday("values", _with_gaps)
class PoolsOverGaps(Headed):
    def forward(self, x):
        return self.head(F.max_pool1d(x.transpose(1, 2), 2).transpose(1, 2).nan_to_num(0.5))


@everyday("values", _with_gaps)
class LowestOrDefault(Headed):
    def forward(self, x):
        lowest = x.clamp(-2, 2).min(1).values
        return self.head(torch.where(lowest != lowest, 1.0, lowest))


class Jittered(Headed):
    def forward(self, x):
        return self.head(x + 0.5 * torch.randn_like(x))


@everyday("noise")
def traced_with_noise():
    return torch.jit.trace(Jittered(), torch.randn(2, 3, 6), check_trace=False)


class Whitened(Headed):
    def forward(self, x):
        y = x if x.shape[1] > 8 else self.head(x)
        return y @ torch.linalg.inv(y.transpose(1, 2) @ y + torch.eye(6))


@everyday("operators")
def scripted_with_an_inverse():
    return torch.jit.script(Whitened())


def _louder_or_not(rows, length):
    return frames(rows, length) | ({"gain": torch.rand(1)} if length % 2 else {})


@everyday("inputs", _louder_or_not)
class DefaultGain(Headed):
    def forward(self, x, gain=0.5):
        return self.head(x * gain)


@everyday("inputs", _clips, **LISTS)
class PadsClips(Headed):
    def forward(self, clips):
        return self.head(nn.utils.rnn.pad_sequence(clips, batch_first=True))
