"""int8 for XNNPACK, with a scale for each output channel of the weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from modelport.backends.executorch.lower import bounded, load_parent, save_lowered
from modelport.backends.torch.export.flat import example_tensors
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import Quota
from modelport.runtime.core.progress import tell

_CONVOLUTIONAL = 0.3  # Of the weights in convolutions and linear layers.
_WATCHED_SAMPLES = 16


class _Quantizer(XNNPACKQuantizer):  # type: ignore[misc]
    def transform_for_annotation(self, model: torch.fx.GraphModule) -> torch.fx.GraphModule:
        """The library's makes a float of every number that is added or multiplied, even to an index."""
        return model


def run(job: Job) -> Built:
    """With `options["static"]`, activations have ranges from the samples. Otherwise each call finds its own.

    `options["in_float"]` is the share of the linear layers that stay in float, the noisiest first.
    """
    is_static = bool(job.options.get("static"))
    module = bounded(load_parent(job), job).module(check_guards=False)
    convolutions, linear = (_layers(module, kind) for kind in ("conv", "linear"))
    if not convolutions + linear:
        return Built(declined="it has no convolution and no linear layer")
    is_convolutional = _count_weights(convolutions) >= _CONVOLUTIONAL * _count_weights(convolutions + linear)
    if is_static and not (is_convolutional and job.calibration):
        return Built(declined="fixed ranges are for convolutional networks, with samples")
    count = int(job.options.get("in_float", 0) * len(linear))
    if "in_float" in job.options and not (count and job.calibration):
        return Built(declined="it has too few linear layers or samples to choose among them")
    in_float = _noisiest_first(module, linear, job)[:count] if count else []
    config = get_symmetric_quantization_config(is_per_channel=True, is_dynamic=not is_static)
    quantizer = _Quantizer().set_global(config).set_filter_function(lambda node: node not in in_float)
    observed = prepare_pt2e(module, quantizer)
    _call_on(observed, job.calibration if is_static else job.examples[:1], job)
    note = save_lowered(bounded(convert_pt2e(observed), job), job)
    kind = f"{'static' if is_static else 'dynamic'} int8" + f", but for {count} of {len(linear)} layers" * bool(count)
    return Built(f"{kind}; {note}", has_fixed_ranges=is_static)


def _layers(module: torch.fx.GraphModule, kind: str) -> list[Any]:
    calls = [node for node in module.graph.nodes if str(node.target).startswith(f"aten.{kind}")]
    return [node for node in calls if node.args[1].op == "get_attr"]


def _count_weights(layers: Sequence[Any]) -> int:
    return sum(layer.args[1].meta["val"].numel() for layer in layers)


def _call_on(call: Callable[..., object], cases: Sequence[Path], job: Job) -> None:
    quota = Quota(job.calls)
    for number, case in enumerate(cases, 1):
        tell(f"running sample {number} of {len(cases)}")
        with torch.no_grad():
            call(*example_tensors(case, job.signature))
        quota.spend()
        if quota.left <= 0:
            break


def _noisiest_first(module: torch.fx.GraphModule, layers: Sequence[Any], job: Job) -> list[Any]:
    """By the error that rounding each row of its input makes in a layer's result."""
    noise = dict.fromkeys(layers, 0.0)

    class Watching(torch.fx.Interpreter):
        def run_node(self, node: Any) -> Any:
            result = super().run_node(node)
            if node in noise:
                rows, weight = (self.env[argument] for argument in node.args[:2])
                step = (rows.amax(-1, keepdim=True) - rows.amin(-1, keepdim=True)).clamp(min=1e-30) / 255
                error = ((rows / step).round() * step - rows) @ weight.T
                noise[node] += float(error.square().sum() / result.square().sum().clamp(min=1e-30))
            return result

    _call_on(Watching(module).run, job.calibration[:_WATCHED_SAMPLES], job)
    return sorted(layers, key=noise.__getitem__, reverse=True)
