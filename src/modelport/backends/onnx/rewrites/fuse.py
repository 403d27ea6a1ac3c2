"""Exact rewrites for ONNX Runtime's CPU provider. The result uses its contrib operators."""

import functools
from collections import Counter
from typing import Literal, TypeAlias

import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.graph.nodes import Rule, clean, rewrite
from modelport.backends.onnx.rewrites import activations, attention, convolutions
from modelport.backends.onnx.rewrites.tidy import settle
from modelport.backends.onnx.sessions import open_model
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import scratch, search_cases
from modelport.build.system.timing import interleave, time_round
from modelport.runtime.core.tensors import read_case

Form: TypeAlias = Literal["products", "lifted"]

_RACE_SECONDS = 0.3
# Products keep a near tie: they are the form that int8 can speed up.
_LIFTED_MUST_TAKE = 0.93

_AS_PRODUCTS: dict[str, Rule] = {
    "normalized convolution": convolutions.normalized_conv_as_product,
    "convolution as product": convolutions.conv_as_product,
    "convolution in 2-D": convolutions.lift_grouped_to_2d,
}
_LIFTED: dict[str, Rule] = {"convolution in 2-D": convolutions.lift_to_2d}


def run(job: Job, form: Form | None = None) -> Built:
    """With no `form` for 1-D convolutions, here or as an option, the two are timed."""
    assert job.parent is not None
    model = load_model(job.parent)
    settle(model)
    counts = _apply(model, {"layer norm": activations.fuse_layer_norm, "GELU": activations.fuse_gelu})
    counts += _apply(model, {"affine": activations.fold_affine_into_norm, "attention": attention.fuse_attention})
    model, chosen, form = _choose_convolutions(model, job, form or job.options.get("form"))
    counts += chosen
    if kept_apart := rewrite(model, activations.keep_residual_apart):
        counts["residual"] = kept_apart
    if not counts:
        return Built(declined="nothing to fuse")
    clean(model)
    save_model(model, job.target)
    return Built(note=", ".join(f"{name} ×{count}" for name, count in counts.items()), choices={"form": form})


def _apply(model: ir.Model, rules: dict[str, Rule]) -> Counter[str]:
    counts = +Counter({name: rewrite(model, rule) for name, rule in rules.items()})
    if counts:
        rewrite(model, convolutions.sink_transpose)
        settle(model)
    return counts


def _choose_convolutions(model: ir.Model, job: Job, form: Form | None) -> tuple[ir.Model, Counter[str], Form]:
    cases = search_cases(job)
    if form is not None or not cases:
        return model, _apply(model, _LIFTED if form == "lifted" else _AS_PRODUCTS), form or "products"
    lifted = model.clone()
    lifted_counts = _apply(lifted, _LIFTED)
    counts = _apply(model, _AS_PRODUCTS) if lifted_counts else lifted_counts
    if counts == lifted_counts or job.calls < 4 * job.calls_per_build:
        return model, counts, "products"
    inputs = read_case(cases[0]).inputs
    with scratch(job) as folder:
        calls = [open_model(option, folder, job.threads) for option in (model, lifted)]
        rounds = interleave([functools.partial(time_round, call, [inputs]) for call in calls], _RACE_SECONDS)
    as_products, in_2d = (min(each.latency for each in timings) for timings in rounds)
    return (lifted, lifted_counts, "lifted") if in_2d < _LIFTED_MUST_TAKE * as_products else (model, counts, "products")
