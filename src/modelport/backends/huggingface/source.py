"""A Hugging Face model, by name or from a folder, with its own tokenizer or processor."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from modelport.backends.torch.source.module import open_module
from modelport.core.errors import InputError, first_line
from modelport.core.model import Model
from modelport.sources.source import Context, Source
from modelport.tasks.processor import ProcessorEncoder, load_processor


def open_pretrained(location: str | Path, context: Context) -> Source:
    name = str(location)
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
        model, loading = kind.from_pretrained(
            name, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:
        raise InputError(
            f"Cannot load the Hugging Face model {name}: {first_line(error).rstrip('.')}. "
            "Check its name, and that its files are whole and can be reached."
        ) from error
    notes: list[str] = []
    if config.is_encoder_decoder and not context.entries:
        from modelport.backends.huggingface.seq2seq import as_entries

        model, notes = as_entries(model)
    source = open_module(model, Path(name).resolve().name if Path(name).is_dir() else f"hf:{name}", context)
    source.warnings += notes
    source.state = {name: dict(pairs) for name, pairs in model.state.items()} if isinstance(model, Model) else {}
    if missing := sorted(loading["missing_keys"]):
        source.warnings.append(f"The checkpoint lacks {len(missing)} weight(s), left random: {', '.join(missing[:3])}.")
    assets: dict[str, Any] = {}
    labels = [config.id2label[index] for index in sorted(config.id2label or ())]
    if processor := load_processor(name):
        limit = getattr(config, "max_position_embeddings", None)
        source.encoder = ProcessorEncoder(processor, labels, limit)
        assets["processor"] = source.encoder.save
    if any(not label.startswith("LABEL_") for label in labels):
        assets["labels.json"] = lambda path: path.write_text(json.dumps(labels, ensure_ascii=False), "utf-8")
    source.assets = assets
    return source
