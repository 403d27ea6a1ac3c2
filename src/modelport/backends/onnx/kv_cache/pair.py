"""Give a freshly exported entry that generates its cached form."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from modelport.backends.onnx.graph.files import load_model, save_beside
from modelport.backends.onnx.graph.nodes import forget_inner_axes
from modelport.backends.onnx.kernels.kv_cache_form import as_entry
from modelport.backends.onnx.kv_cache.derive import derive_cached
from modelport.backends.onnx.sessions import open_call, open_model
from modelport.build.core.job import Job
from modelport.build.quantize.cases import scratch
from modelport.runtime.core.tensors import read_case
from modelport.runtime.core.tolerance import first_difference
from modelport.runtime.engines.kv_cache_names import cached_path


def add_cached_form(path: Path, pairs: Mapping[str, str], metadata: Mapping[str, str]) -> None:
    """The file at `path` has its weights in a side file. Raises StepError."""
    model = load_model(path)
    scores = model.graph.outputs[0].shape
    derive_cached(model, pairs)
    model.graph.outputs[0].shape = scores
    model.metadata_props.update(metadata)
    forget_inner_axes(model)
    save_beside(model, cached_path(path))


def offer_cached_form(job: Job) -> None:
    """For the decoder of an encoder-decoder model, which generates without that form too, only more slowly."""
    with contextlib.suppress(Exception), scratch(job) as folder:
        add_cached_form(job.target, job.kv_cache_pairs, {})
        entry, inputs = load_model(cached_path(job.target)), read_case(job.examples[0]).inputs
        as_entry(entry, job.signature)
        calls = open_call(job.target, job.threads), open_model(entry, folder, job.threads, kernels=False)
        plain, cached = (dict(zip(job.signature.output_names, call(inputs), strict=True)) for call in calls)
        if not first_difference(plain, cached, job.gate):
            return
    cached_path(job.target).unlink(missing_ok=True)
