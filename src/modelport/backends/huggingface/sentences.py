"""A sentence-transformers model: the modules that follow the transformer, and how it prepares its text."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from modelport.build.encoders.processor import ProcessorEncoder
from modelport.build.samples.read import Sample
from modelport.build.sources.sentence_settings import EMBEDDER, EMBEDDING
from modelport.runtime.core.errors import InputError, first_line, require
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tolerance import compare_exactly
from modelport.runtime.tasks.processor import TextRules

_TEXTS = ("A Short One.", "  Über-long CAFÉ names, 3.5 of them!\n", "It goes on and on, past any limit. " * 120)


class SentenceModules(torch.nn.Module):
    """`settings` are what `encode` gives the modules besides tensors. The outputs in `dropped` are left out."""

    def __init__(self, reference: Any, settings: dict[str, Any], dropped: Collection[str]) -> None:
        super().__init__()
        self.steps = torch.nn.Sequential(*list(reference)[1:]).eval()
        self.settings, self.width, self.dropped = settings, reference.truncate_dim, tuple(dropped)
        self.train(False)

    def forward(self, features: dict[str, Any]) -> torch.Tensor:
        embedding: torch.Tensor = self.steps(self.settings | features)[EMBEDDING]
        return embedding if self.width is None else embedding[..., : self.width]


def add_embedding(model: Any, name: str, missing: Collection[str]) -> tuple[ProcessorEncoder, list[str]]:
    """From now on the model also returns what `encode` does. Gives the encoder for its text, and warnings."""
    reference = load_reference(name)
    prompt = reference.prompts.get(reference.default_prompt_name) or ""
    features = reference.preprocess([_TEXTS[0]], prompt=prompt or None)
    settings = {"prompt_length": int(features["prompt_length"])} if "prompt_length" in features else {}
    # Many such checkpoints leave out the pooler, which `encode` never uses.
    dropped = ["pooler_output"] * any("pooler." in weight for weight in missing)
    model.sentence_modules = SentenceModules(reference, settings, dropped)
    model.register_forward_hook(_with_embedding, with_kwargs=True)
    encoder = encoder_for(reference, name)
    _check(model, encoder, reference)
    return encoder, ['"pooler_output" is left out, since the checkpoint has no weights for it.'] * len(dropped)


def encoder_for(reference: Any, name: str) -> ProcessorEncoder:
    prompt = reference.prompts.get(reference.default_prompt_name) or ""
    rules = TextRules(prompt, bool(getattr(reference[0], "do_lower_case", False)))
    return ProcessorEncoder(reference.tokenizer, max_tokens=reference.max_seq_length, rules=rules, location=name)


def encode(name: str, texts: Sequence[str], **options: Any) -> Any:
    return load_reference(name).encode(list(texts), show_progress_bar=False, **options)


def load_reference(name: str, kind: str = EMBEDDER) -> Any:
    require("sentence_transformers", "hf", "A sentence-transformers model")
    import sentence_transformers

    try:
        options = {"dtype": torch.float32}
        return getattr(sentence_transformers, kind)(
            name, device="cpu", trust_remote_code=False, model_kwargs=options
        ).eval()
    except Exception as error:
        raise InputError(
            f"Cannot load the sentence-transformers modules of {name}: {first_line(error, 200).rstrip('.')}. "
            "Check that its folder is whole, or build the model in a model file."
        ) from error


def _with_embedding(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: Any) -> dict[str, Any]:
    given = dict(zip(inspect.signature(model.forward).parameters, args, strict=False)) | kwargs
    states = outputs if "last_hidden_state" in outputs else model.base_model(**given)
    features = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
    embedding = model.sentence_modules(features | {"token_embeddings": states["last_hidden_state"]})
    kept = {name: value for name, value in outputs.items() if name not in model.sentence_modules.dropped}
    return kept | {EMBEDDING: embedding}


def _check(model: Any, encoder: ProcessorEncoder, reference: Any) -> None:
    """The model with its modules is the reference for every artifact, so it is held to `encode` itself."""
    parameters = list(inspect.signature(model.forward).parameters)
    for text in _TEXTS:
        try:
            inputs = encoder.encode(Sample("a built-in sentence", "text", text), parameters, None)
            with torch.no_grad():
                got = model(**{name: torch.from_numpy(array) for name, array in inputs.items()})[EMBEDDING][0].numpy()
            difference = compare_exactly(np.asarray(reference.encode(text, show_progress_bar=False)), got, Gate())
            problem = difference and difference.text
        except Exception as error:
            problem = first_line(error, 200)
        if problem:
            raise InputError(
                f"The model's modules cannot be exported so that they equal SentenceTransformer.encode ({problem}). "
                "Build the model in a model file."
            )
