"""Models with operators of their own, autocast, complex and sparse tensors, batch statistics, bags and numbers."""

import torch
import torch.nn.functional as F
from torch import nn

MODELS = {}


class Net(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)


def model(call, samples=((2,), (3,), (5,)), checks=((1,), (9,)), **parts):
    """The function is a `forward`. `call` makes one call's arguments of each tuple, and `parts` make the attributes."""

    def register(forward):
        def make():
            torch.manual_seed(0)
            net = type(forward.__name__, (Net,), {"forward": forward})(**{k: part() for k, part in parts.items()})
            return net.eval(), [call(*each) for each in samples], [call(*each) for each in checks]

        MODELS[forward.__name__] = make

    return register


def rows(count):
    return {"x": torch.randn(count, 6)}


def linear():
    return nn.Linear(6, 6)


@torch.library.custom_op("unusual::split_gate", mutates_args=())
def split_gate(x: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x.sigmoid() * scale, torch.logaddexp(x, -x)


@torch.library.custom_op("unusual::add_into", mutates_args=["x"], device_types="cpu")
def add_into(x: torch.Tensor, y: torch.Tensor) -> None:
    x.add_(split_gate(y, 2.0)[0])


torch.library.define("unusual::rms", "(Tensor x) -> Tensor")
torch.library.impl("unusual::rms", "cpu", lambda x: x * x.square().mean(-1, keepdim=True).add(1e-3).rsqrt())


@model(rows, layer=linear)
def operator_with_two_results(self, x):
    gate, value = split_gate(self.layer(x), 0.5)
    return gate * value


@model(rows, layer=linear)
def operator_that_writes_and_calls_another(self, x):
    add_into(hidden := self.layer(x), x)
    return hidden


@model(rows, layer=linear)
def operator_defined_by_its_schema(self, x):
    return torch.ops.unusual.rms(self.layer(x))


@model(rows, layer=linear)
@torch.autocast("cpu", torch.bfloat16)
def autocast_as_a_decorator(self, x):
    return self.layer(self.layer(x).relu()).float()


@model(lambda n: {"x": torch.randn(n, 2, 9)}, conv=lambda: nn.Conv1d(2, 4, 3))
def autocast_to_fp16_with_a_16_bit_result(self, x):
    with torch.autocast("cpu", torch.float16):
        return self.conv(x).tanh()


@model(rows, layer=linear)
def autocast_switched_off_inside(self, x):
    with torch.amp.autocast("cpu"):
        hidden = self.layer(x)
        with torch.autocast("cpu", enabled=False):
            hidden = hidden.float().softmax(-1)
        return hidden @ self.layer.weight + x


def spectra(count):
    return {"z": torch.randn(count, 4 + count, 5, dtype=torch.complex64)}


@model(spectra, layer=lambda: nn.Linear(5, 2))
def complex_in_and_real_out(self, z):
    return self.layer(z.real * z.imag + z.abs())


@model(rows, layer=linear)
def real_in_and_complex_out(self, x):
    return {"bins": torch.fft.rfft(self.layer(x)), "level": x.mean(-1)}


@model(
    lambda n: spectra(n) | {"gain": torch.rand(n)}, weight=lambda: nn.Parameter(torch.randn(5, 5, dtype=torch.cfloat))
)
def complex_weights_beside_a_real_input(self, z, gain):
    return (z @ self.weight).conj() * gain[:, None, None] + z


def adjacency():
    return (torch.rand(6, 6) < 0.4) * torch.rand(6, 6)


@model(rows, graph=lambda: adjacency().to_sparse_csr())
def sparse_in_csr(self, x):
    return (self.graph @ x.T).T


@model(rows, graph=lambda: adjacency().to_sparse(), layer=linear)
def sparse_transposed_with_a_bias(self, x):
    return torch.sparse.addmm(self.layer(x).T, self.graph.t(), x.T).T


@model(lambda n: {"x": torch.randn(n + 3, 6), "edges": torch.randint(n + 3, (2, 4 * n))}, layer=linear)
def sparse_made_from_edges(self, x, edges):
    graph = torch.sparse_coo_tensor(edges, torch.ones(edges.shape[1]), (x.shape[0], x.shape[0]))
    return torch.sparse.mm(graph.coalesce(), self.layer(x))


def own_statistics(kind, width, **options):
    return lambda: nn.Sequential(*(kind(width, track_running_stats=False, **options) for _ in range(2)))


@model(rows, ((4,), (6,), (8,)), ((3,), (20,)), norms=own_statistics(nn.BatchNorm1d, 6), layer=linear)
def batch_statistics_of_rows(self, x):
    return self.norms(self.layer(x).tanh())


@model(lambda n: {"x": torch.randn(n, 2, 3, 4, 5)}, norms=own_statistics(nn.BatchNorm3d, 2, affine=False))
def batch_statistics_of_volumes(self, x):
    return self.norms(x.sin()) + x


@model(lambda n: {"x": torch.randn(n, 6, 7)}, gain=lambda: nn.Parameter(torch.rand(6)))
def batch_statistics_by_function(self, x):
    for _ in range(2):
        x = F.batch_norm(x, None, None, self.gain, training=True, eps=1e-3).relu()
    return x


def bags(*lengths):
    return {"words": torch.randint(9, (sum(lengths),)), "offsets": torch.tensor([0, *lengths[:-1]]).cumsum(0)}


BAGS = ((4, 3), (5, 2, 6), (9,)), ((0, 7, 0, 0, 3), (5, 0), (1,))


@model(bags, *BAGS, bag=lambda: nn.EmbeddingBag(9, 4, mode="mean", padding_idx=2))
def bags_with_padding(self, words, offsets):
    return self.bag(words, offsets)


@model(bags, *BAGS, bag=lambda: nn.EmbeddingBag(9, 4, mode="sum"))
def bags_with_weights(self, words, offsets):
    return self.bag(words, offsets, per_sample_weights=1 / (1 + words.float()))


@model(bags, *BAGS, bag=lambda: nn.EmbeddingBag(9, 4, mode="max", include_last_offset=True))
def bags_with_their_last_offset(self, words, offsets):
    return self.bag(words, torch.cat([offsets, torch.full((1,), words.shape[0])]))


def with_number(count, number):
    return {"x": torch.randn(1, 2, 8 + count), "number": number}


def numbers(usual, *others):
    return with_number, [(count, usual) for count in (2, 3, 5)], [(4, each) for each in (usual, *others)]


@model(*numbers(2.0, 1.5, 0.5))
def number_as_a_scale(self, x, number: float):
    return F.interpolate(x, scale_factor=number)


@model(*numbers(0.2, 0.5))
def number_as_a_slope(self, x, number: float):
    return F.leaky_relu(x, number)


@model(*numbers(2, 3))
def number_as_a_window(self, x, number: int):
    return F.avg_pool1d(x, number)


@model(lambda n, zoom: {"x": torch.randn(1, 2, 10, 6 + n), "zoom": zoom}, *numbers(2.0, 0.7, 5 / 6, 1.05)[1:])
def number_as_a_zoom(self, x, zoom: float):
    return [F.interpolate(x, scale_factor=zoom, mode=mode) for mode in ("bilinear", "bicubic")]
