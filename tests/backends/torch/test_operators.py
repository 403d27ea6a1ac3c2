"""Each replaced operator, exported at one size and run at others. The gate would only hide a fault by falling back."""

import io

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import linalg, special

from modelport.backends.onnx.rewrites.kernel_types import cast_for_kernels
from modelport.backends.onnx.rewrites.tidy import tidy
from modelport.backends.torch.repairs.operators import Replacements
from modelport.backends.torch.repairs.subgraphs import build_subgraphs
from modelport.backends.torch.source.draws import Draws

pytestmark = pytest.mark.filterwarnings("ignore")
EDGES = torch.linspace(-2, 2, 7)
WEIGHTS = torch.linspace(-1, 1, 48).reshape(3, 4, 4)


def square(x):
    """Positive definite, and of a size that varies."""
    return x @ x.mT + torch.eye(x.shape[1])


def gappy(x):
    return x.masked_fill(x > 1.5, torch.nan)


def whole(x):
    return (9 * x).long()


FAMILIES = {
    "linear systems": lambda x: (
        linalg.inv(square(x)),
        linalg.solve(x[:, :4], x.mT),
        linalg.solve(square(x), x[..., 0]),
        *linalg.slogdet(x[:, :4]),
        square(x).logdet(),
        torch.cholesky_solve(x, linalg.cholesky(square(x))),
        linalg.solve_triangular(square(x), x, upper=False),
        linalg.solve_triangular(square(x) / 9, x.mT, upper=True, left=False, unitriangular=True),
    ),
    "products": lambda x: (
        linalg.matrix_power(x[:, :4], -2),
        linalg.matrix_exp(x[:, :4]),
        torch.cov(x[0].T),
        torch.corrcoef(x[0].T),
        torch.kron(x[0], x[0]),
        torch.cdist(x, x + 1, p=1),
        F.bilinear(x, x, WEIGHTS),
        F.grouped_mm(x[0], WEIGHTS, offs=torch.tensor([1, 1, 0]).int() + torch.tensor([0, 0, 1]).int() * x.shape[1]),
    ),
    "searches": lambda x: (
        torch.searchsorted(EDGES, gappy(x)),
        torch.searchsorted(x.round().sort(-1).values, x.round(), right=True),
        torch.bucketize(x.round(), EDGES, out_int32=True),
        torch.isin(x.round(), EDGES),
        *torch.unique_consecutive(x.round(), return_inverse=True, return_counts=True),
    ),
    "ranks": lambda x: (
        x.median(),
        *x.median(1),
        gappy(x).median(1).values,
        gappy(x).nanmedian(1).values,
        x.quantile(0.3, 1, interpolation="nearest"),
        gappy(x).nanquantile(torch.tensor([0.2, 0.7]), 1, keepdim=True),
        *x.kthvalue(2, 1),
        x.round().mode(1).values,
        x.histc(5, -1, 1),
        x.histc(5),
        torch.histogram(x, EDGES).hist,
    ),
    "scans": lambda x: (*x.round().cummax(1), *gappy(x).cummin(1), x.cumprod(1), x.logcumsumexp(1), (x > 0).cumsum(1)),
    "special functions": lambda x: (
        *(function(4 * x) for function in (torch.lgamma, torch.digamma, torch.expm1, special.log_ndtr, torch.frac)),
        *(function(x) for function in (torch.sinh, torch.asinh, torch.exp2, special.ndtr, torch.signbit)),
        (3 * x).erfc().log(),
        x.tanh().erfinv(),
        special.ndtri(x.sigmoid()),
        torch.xlogy(x.round(), x.abs()),
        torch.logaddexp(x, 50 * x),
        gappy(x).nanmean(1),
    ),
    "integers": lambda x: (whole(x) ^ 5, whole(x) | 6, ~whole(x), whole(x) >> 1, whole(x) // 4, (x > -2).all((1, 2))),
    "layouts": lambda x: (
        torch.diag_embed(x, 1),
        x.rot90(1, [1, 2]),
        x.movedim(0, -1),
        x.permute(0, -1, -2),
        x.take_along_dim(x[:1].argsort(1), 1),
        x.repeat_interleave(2, -1),
        x.repeat_interleave(whole(x[0, :, 0]).abs(), 1),
        *x.tensor_split(4, 1),
        x.roll(x.shape[0], 1),
        x.as_strided((x.shape[0], x.shape[1] - 1, 8), x.stride()),
        x.slice_scatter(x[:, :2], 1, 1, 3),
        (x > 0).scatter(1, x.argmin(1, True), True),
        torch.triu_indices(x.shape[1], 4, 1),
    ),
    "images": lambda x: (
        F.affine_grid(x[:, :2, :3], (x.shape[0], 1, x.shape[1], 4)),
        F.fold(F.unfold(x[None], 2), x.shape[1:], 2),
        F.max_unpool2d(*F.max_pool2d(x[None], 2, return_indices=True), 2),
        F.interpolate(x[None], size=(3, 3), mode="bilinear", antialias=True),
        F.interpolate(x[None], size=(9, 7), mode="bicubic", antialias=True),
        F.interpolate(x.mT, size=7, mode="nearest-exact"),
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_replaced_operators_give_the_values_of_torch(family):
    class Replaced(torch.nn.Module):
        def forward(self, x):
            with Replacements(onnx_nodes=True):
                return FAMILIES[family](x)

    torch.manual_seed(0)
    inputs, file = [torch.randn(2, 6, 4), torch.randn(3, 9, 4), torch.randn(1, 17, 4)], io.BytesIO()
    options = {"opset_version": 18, "input_names": ["x"], "dynamic_axes": {"x": [0, 1]}, "autograd_inlining": False}
    torch.onnx.export(Replaced(), (inputs[0],), file, dynamo=False, do_constant_folding=False, **options)
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    build_subgraphs(model)
    tidy(model)
    cast_for_kernels(model)
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    for x in inputs:
        for number, pair in enumerate(zip(session.run(None, {"x": x.numpy()}), FAMILIES[family](x), strict=True)):
            np.testing.assert_allclose(pair[0], pair[1].numpy(), 1e-3, 2e-5, err_msg=f"result {number}", strict=True)


WIDE = torch.full((100, 40), 0.3)
DRAWS = {
    "normal": lambda: torch.normal(WIDE, 2.0),
    "uniform_": lambda: WIDE.clone().uniform_(-1, 3),
    "bernoulli": lambda: torch.bernoulli(WIDE),
    "randint": lambda: torch.randint(2, 9, (4000,)),
    "exponential_": lambda: WIDE.clone().exponential_(2),
    "dropout2d": lambda: F.dropout2d(WIDE.view(100, 40, 1, 1), 0.2),
    "multinomial": lambda: torch.multinomial(torch.tensor([0.1, 0.6, 0.3]).expand(2000, 3), 2)[:, 1],
    "with replacement": lambda: torch.multinomial(torch.tensor([0.1, 0.6, 0.3]), 4000, replacement=True),
    "gumbel_softmax": lambda: F.gumbel_softmax(torch.tensor([0.0, 1.0]).expand(4000, 2))[:, 0],
}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", DRAWS)
def test_a_seeded_draw_has_the_distribution_of_the_one_that_it_replaces(name, seed):
    torch.manual_seed(0)
    theirs = DRAWS[name]()
    with Draws(torch.tensor(seed)):
        ours, again = DRAWS[name](), DRAWS[name]()
    assert (ours.shape, ours.dtype, torch.equal(ours, again)) == (theirs.shape, theirs.dtype, seed != 0)
    spread = theirs.float().std()
    assert abs(ours.float().mean() - theirs.float().mean()) < 0.1 * spread
    assert abs(ours.float().std() / spread - 1) < 0.1
