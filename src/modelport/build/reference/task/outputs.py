"""Which of a model's outputs a task reads."""

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature
from modelport.runtime.tasks.record import TaskRecord

_VECTORS = ("sentence_embedding", "text_embeds", "image_embeds", "embeddings")
_STATES = ("last_hidden_state", "token_embeddings")
# The outputs' usual names, and the axes that each has.
_USUAL = {
    "rerank": (("logits",), (1, 2)),
    "classify": (("logits",), (2,)),
    "entities": (("logits",), (3,)),
    "answer": (("start_logits", "end_logits"), (2,)),
    "segment": (("logits",), (4,)),
    "transcribe": (("logits",), (3,)),
}


def token_states(signature: Signature) -> str | None:
    """The output that has a vector for each token."""
    names = [spec.name for spec in signature.outputs if len(spec.shape) == 3 and "logits" not in spec.name]
    return next((name for name in (*_STATES, *names) if name in names), None)


def outputs_for(record: TaskRecord, signature: Signature) -> tuple[str, ...]:
    """The outputs that the record names; or those of the usual names; or else the first."""
    if record.name == "generate":
        raise InputError("only a Hugging Face language model or encoder-decoder model generates text")
    ranks: tuple[int, ...]
    specs = {spec.name: spec for spec in signature.outputs}
    if record.name == "embed" and record.embedding and record.embedding.pooling and not record.embedding.states:
        usual, ranks = [token_states(signature) or "token states"], (3,)
    elif record.name == "embed":
        # A text model's pooler is trained for something else, if at all.
        pooled = () if "input_ids" in signature.input_names else ("pooler_output",)
        others = [name for name in specs if "logits" not in name]
        usual = [name for name in (*_VECTORS, *pooled, *_STATES, *others) if name in specs][:1] or ["embeddings"]
        ranks = (2, 3, 4)
    else:
        names, ranks = _USUAL[record.name]
        usual = list(names if specs.keys() >= set(names) or len(specs) < len(names) else list(specs)[: len(names)])
    chosen = record.outputs or tuple(usual)
    if len(chosen) != len(usual) or not all(name in specs and len(specs[name].shape) in ranks for name in chosen):
        found = "; ".join(map(str, signature.outputs))
        raise InputError(f"it needs {' and '.join(usual)} with {ranks[0]} axes, and the outputs are {found}")
    if record.name == "rerank" and specs[chosen[0]].shape[1:] not in ((), (1,)):
        raise InputError(f"it needs one score for each pair, and the output is {specs[chosen[0]]}")
    if record.name == "embed" and specs[chosen[0]].shape[2:] != (1, 1) and len(specs[chosen[0]].shape) == 4:
        raise InputError(f"it needs a vector or a sequence of them, and the output is {specs[chosen[0]]}")
    return chosen
