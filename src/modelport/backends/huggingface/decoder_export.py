"""A language model to ONNX, traced once with its KV cache. Its plain `forward` is that graph without the cache."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from modelport.backends.huggingface.seq2seq import Cache, as_cache, as_tensors
from modelport.backends.huggingface.splicing import SplicedLanguageModel
from modelport.backends.onnx.finish import conform
from modelport.backends.onnx.graph.files import load_model, save_beside
from modelport.backends.onnx.kernels.kv_cache_form import drop_cache
from modelport.backends.onnx.kv_cache.pair import add_cached_form
from modelport.backends.torch.export import onnx_dynamo, onnx_legacy
from modelport.backends.torch.source.call import reference_mode
from modelport.backends.torch.source.entry import TorchEntry
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import scratch
from modelport.runtime.core.errors import first_line
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.core.tensors import Case, Tensors, write_case
from modelport.runtime.engines.kv_cache_names import KEPT
from modelport.runtime.generation.rules import IDS, IMAGE_EMBEDS, LOGITS, MASK, POSITIONS, ROPE_DELTAS, SPLICED_INPUTS

_SEEN = 5  # Of the example's positions.
_EXAMPLE_MASK = np.array([[1] * 9, [0] + [1] * 8])


class WithKvCache(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.spliced = model if isinstance(model, SplicedLanguageModel) else None
        self.model, self.training = model.model if self.spliced else model, False
        taken = inspect.signature(self.model.forward).parameters
        self._cache_name = "cache" if "cache" in taken else "past_key_values"
        self._takes_positions = POSITIONS in taken

    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        position_ids: torch.Tensor,
        kept: torch.Tensor,
        past: Cache,
        image_embeds: torch.Tensor | None = None,
        rope_deltas: torch.Tensor | None = None,
    ) -> dict[str, Any]:
        cache, images = as_cache(past), {IMAGE_EMBEDS: image_embeds, ROPE_DELTAS: rope_deltas}
        given = {name: tensor for name, tensor in images.items() if tensor is not None}
        logits = self.step(input_ids, attention_mask, position_ids, kept, cache, given)
        return {LOGITS: logits, "present": as_tensors(cache)}

    def step(
        self,
        ids: torch.Tensor,
        mask: torch.Tensor,
        positions: torch.Tensor,
        kept: torch.Tensor,
        cache: Any,
        images: dict[str, torch.Tensor] | None = None,
    ) -> Any:
        """The head is given only the `kept` positions."""
        given = {self._cache_name: cache} | ({POSITIONS: positions} if self._takes_positions else {})
        with contextlib.ExitStack() as hooks:
            if self.spliced and images:
                given |= hooks.enter_context(self.spliced.splicing(ids, mask, images, positions))
            else:
                given[IDS] = ids
            head = self.model.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(lambda _, states: states[0].index_select(1, kept)))
            return self.model(attention_mask=mask, use_cache=True, **given).logits


def run(job: Job, entry: TorchEntry) -> Built:
    if job.signature.output_names != [LOGITS]:
        return Built(declined="the model gives more than its logits")
    module = WithKvCache(entry.fresh())
    try:
        with reference_mode():
            example, is_masked = _example(module, job.signature.outputs[0].shape[-1])
    except Exception as error:
        return Built(declined=f"its KV cache is not a plain one of keys and values ({first_line(error, 120)})")
    for spec in (spec for spec in job.signature.inputs if spec.name in SPLICED_INPUTS):
        example[spec.name] = torch.from_numpy(np.zeros((*example[IDS].shape, int(spec.shape[-1])), spec.dtype))
    cached = TorchEntry(module)
    (inputs,) = cached.bind([("", example)])
    pairs = {name.replace("past", "present"): name for name in inputs if name.startswith("past")}
    export = onnx_dynamo.run if job.options.get("exporter") == "dynamo" else onnx_legacy.run
    with scratch(job) as folder, _masks_by_broadcasting():
        write_case(path := folder / "example.npz", Case(inputs))
        signature = _signature(inputs, pairs, job.signature)
        built = export(dataclasses.replace(job, signature=signature, examples=(path,), kv_cache_pairs=pairs), cached)
    if built.declined:
        return built
    notes = {POSITIONS: MASK} if is_masked else {}
    add_cached_form(job.target, pairs, notes)
    plain = load_model(job.target)
    plain.metadata_props.update(notes)
    drop_cache(plain, pairs, job.signature)
    conform(plain, job)
    save_beside(plain, job.target)
    return dataclasses.replace(built, note=f"{built.note}, with a KV cache")


@contextlib.contextmanager
def _masks_by_broadcasting() -> Iterator[None]:
    """transformers builds a mask that has a model's own rules with vmap, which no exporter takes."""
    makers = dict(ALL_MASK_ATTENTION_FUNCTIONS)
    for name, make in makers.items():
        ALL_MASK_ATTENTION_FUNCTIONS[name] = lambda make=make, **given: make(**given | {"use_vmap": False})
    try:
        yield
    finally:
        ALL_MASK_ATTENTION_FUNCTIONS.update(makers)


def _example(module: WithKvCache, vocabulary: Any) -> tuple[dict[str, Any], bool]:
    """A call in the middle of a text, and whether the model by itself numbers positions by the mask."""
    mask, cache, every = torch.from_numpy(_EXAMPLE_MASK), DynamicCache(), torch.arange(_EXAMPLE_MASK.shape[1])
    ids, positions = torch.arange(mask.numel()).reshape(mask.shape) * 7 % vocabulary, (mask.cumsum(1) - 1) * mask
    module.step(ids[:, :_SEEN], mask[:, :_SEEN], positions[:, :_SEEN], every[:1], cache)
    layers: list[Any] = cache.layers
    if not layers or any(type(each) is not DynamicLayer or each.keys.shape[2:-1] != (_SEEN,) for each in layers):
        raise ValueError("it keeps other state")
    new = {IDS: ids[:, _SEEN:], POSITIONS: positions[:, _SEEN:], KEPT: every[1:4]}
    example = {**new, MASK: mask, "past": as_tensors(cache)}
    own = module.model(input_ids=ids, attention_mask=mask, use_cache=False).logits[1, 1:]
    counted = module.step(ids, mask, torch.ones_like(mask).cumsum(1) - 1, every, DynamicCache())[1, 1:]
    by_mask = module.step(ids, mask, positions, every, DynamicCache())[1, 1:]
    return example, bool((by_mask - own).norm() < 1e-3 * (counted - own).norm())


def _signature(inputs: Tensors, pairs: dict[str, str], plain: Signature) -> Signature:
    lengths = {IDS: "new", MASK: "length", POSITIONS: "new"}
    specs = [TensorSpec(name, "int64", ("batch", length)) for name, length in lengths.items()]
    specs.append(TensorSpec(KEPT, "int64", ("kept",)))
    outputs = [TensorSpec(LOGITS, "float32", ("batch", "kept", plain.outputs[0].shape[-1]))]
    for present, past in pairs.items():
        _, heads, _, size = inputs[past].shape
        specs.append(TensorSpec(past, "float32", ("batch", heads, "seen", size)))
        outputs.append(TensorSpec(present, "float32", ("batch", heads, "grown", size)))
    for spec in (spec for spec in plain.inputs if spec.name in SPLICED_INPUTS):
        specs.append(TensorSpec(spec.name, spec.dtype, ("batch", "new", spec.shape[-1])))
    return Signature(tuple(specs), tuple(outputs), dict.fromkeys(("batch", "new", "length", "seen", "kept"), Axis()))
