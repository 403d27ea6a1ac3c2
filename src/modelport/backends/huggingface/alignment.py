"""The cross-attention heads by which transformers times a transcript's words."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch


def alignment_heads(model: Any) -> list[tuple[int, int]]:
    """The layer and head of each that the generation config names. A distilled model may name some that it lacks."""
    named = getattr(model.generation_config, "alignment_heads", None) or ()
    layers = getattr(model.get_decoder(), "layers", ()) if named else ()
    heads = [(int(layer), int(head)) for layer, head in named]
    exist = all(layer < len(layers) and head < layers[layer].encoder_attn.num_heads for layer, head in heads)
    return heads if exist else []


@contextlib.contextmanager
def keeping_queries(model: Any, heads: Sequence[tuple[int, int]]) -> Iterator[list[torch.Tensor]]:
    """After the block has called the decoder, the list holds each head's scaled queries, as [batch, tokens, size].

    Attention's weights follow from these and the keys. Asking for the weights would keep attention from being fused.
    """
    attentions = {layer: model.get_decoder().layers[layer].encoder_attn for layer, _ in heads}
    projected: dict[Any, torch.Tensor] = {}
    queries: list[torch.Tensor] = []
    with contextlib.ExitStack() as hooks:
        for attention in attentions.values():
            keep = attention.q_proj.register_forward_hook(lambda module, _, output: projected.update({module: output}))
            hooks.callback(keep.remove)
        yield queries
    for layer, head in heads:
        attention = attentions[layer]
        own = projected[attention.q_proj][..., head * attention.head_dim : (head + 1) * attention.head_dim]
        queries.append(own * attention.scaling)
