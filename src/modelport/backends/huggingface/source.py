"""A Hugging Face model, by name or from a folder, with its own tokenizer or processor."""

from __future__ import annotations

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from modelport.backends.huggingface import sentences
from modelport.backends.huggingface.weights import check_fresh_weights, check_head
from modelport.backends.torch.source.module import open_module
from modelport.core.errors import InputError, first_line
from modelport.core.fidelity import Hint
from modelport.core.model import Model
from modelport.sources.source import Context, Source
from modelport.tasks.processor import TEXT_RULES, FailedProcessor, ProcessorEncoder, TextRules, open_processor


def open_pretrained(location: str | Path, context: Context) -> Source:
    name = str(location)
    model, loading = _load(name)
    config, missing = model.config, loading["missing_keys"]
    modules, kind = ([], "") if context.entries else sentences.read_modules(name)
    embeds = bool(modules) and kind == "SentenceTransformer"
    named = (config.architectures or [None])[0]
    notes = check_head(model, named, loading["unexpected_keys"], is_whole=not context.entries and not embeds)
    encoder, whole = None, model
    if embeds:
        encoder, more = sentences.add_embedding(model, name, missing)
        notes += more
    elif modules:
        notes.append(f"This {kind} was exported without the modules that follow its transformer: {', '.join(modules)}.")
    if config.is_encoder_decoder and not context.entries and not embeds:
        from modelport.backends.huggingface.seq2seq import as_entries

        whole, more = as_entries(model)
        notes += more
    source = open_module(whole, Path(name).resolve().name if Path(name).is_dir() else f"hf:{name}", context)
    source.warnings += notes
    source.state = {name: dict(pairs) for name, pairs in whole.state.items()} if isinstance(whole, Model) else {}
    source.check_entry = functools.partial(check_fresh_weights, model, missing)
    source.hints = _hints(model, embeds)
    _add_encoder(source, encoder, name, config)
    return source


def _load(name: str) -> tuple[Any, dict[str, Any]]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)  # Weights that a checkpoint lacks are drawn at random.
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        # An entry that returned its cache would return an object, and nothing here would feed it back.
        for part in (config, config.get_text_config()):
            if hasattr(part, "use_cache"):
                part.use_cache = False
        loaded: tuple[Any, dict[str, Any]] = kind.from_pretrained(
            name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:
        raise InputError(
            f"Cannot load the Hugging Face model {name}: {first_line(error).rstrip('.')}. "
            "Check its name, and that its files are whole and can be reached."
        ) from error
    return loaded


def _hints(model: Any, embeds: bool) -> dict[str, Hint]:
    """What the model's pipeline takes its outputs for."""
    if embeds:
        return {sentences.EMBEDDING: "embedding", "last_hidden_state": "values", "pooler_output": "values"}
    head, problem = type(model).__name__, getattr(model.config, "problem_type", None)
    if "Classification" in head and getattr(model.config, "num_labels", 0) == 1:
        return {"logits": "ranking"}
    if problem in ("multi_label_classification", "regression"):
        return {"logits": "labels" if problem != "regression" else "values"}
    chooses = any(word in head for word in ("Classification", "CTC", "LM", "Generation", "SemanticSegmentation"))
    return {"logits": "classes"} if chooses else {}


def _add_encoder(source: Source, encoder: ProcessorEncoder | None, name: str, config: Any) -> None:
    """With the assets that a bundle needs to do the same."""
    labels = [config.id2label[index] for index in sorted(config.id2label or ())]
    processor, problem = (None, None) if encoder else open_processor(name)
    if processor:
        encoder = ProcessorEncoder(processor, labels, getattr(config, "max_position_embeddings", None), problem=problem)
    assets: dict[str, Any] = {}
    if encoder:
        source.encoder, assets["processor"] = encoder, encoder.save
        source.constants |= {TEXT_RULES: dataclasses.asdict(encoder.rules)} if encoder.rules != TextRules() else {}
    elif problem:
        source.encoder = FailedProcessor(problem, labels)
    if problem:
        source.warnings.append(f"{problem} The bundle lacks it.")
    if any(not label.startswith("LABEL_") for label in labels):
        assets["labels.json"] = lambda path: path.write_text(json.dumps(labels, ensure_ascii=False), "utf-8")
    source.assets = assets
