"""A Hugging Face model, by name or from a folder, with its own tokenizer or processor."""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from modelport.backends.huggingface import locations, retrievers, sentences, towers, vision_language
from modelport.backends.huggingface.adapters import load_merged
from modelport.backends.huggingface.backend import CONFIG
from modelport.backends.huggingface.generation import describe_differences, generation_constants, rules_of
from modelport.backends.huggingface.reference_generator import PretrainedGenerator
from modelport.backends.huggingface.tasks import may_be_sentence_model, offer_task
from modelport.backends.huggingface.weights import check_fresh_weights, check_head
from modelport.backends.torch.source.module import open_module
from modelport.build.core.fidelity import Hint
from modelport.build.core.model import Model
from modelport.build.encoders.encoder import Encoder, NoiseEncoder, TokenIdEncoder
from modelport.build.encoders.hub_files import UnreachableFile, file_at_hand, find_file, refuse_own_code
from modelport.build.encoders.processor import (
    PROCESSOR_CONFIGS,
    TEXT_RULES,
    FailedProcessor,
    ProcessorEncoder,
    open_processor,
)
from modelport.build.encoders.vision_language import VisionLanguageEncoder, text_only
from modelport.build.sources.sentence_settings import EMBEDDER, EMBEDDING, SentenceSettings, read_sentence_settings
from modelport.build.sources.source import Context, Source, TaskOffer
from modelport.runtime.core.errors import InputError, first_line, require
from modelport.runtime.generation.rules import ImageTokens
from modelport.runtime.tasks.processor import TextRules
from modelport.runtime.tasks.record import PROCESSOR

_USUAL_SIDE = 224


def open_timm(name: str, context: Context) -> Source:
    return open_pretrained(locations.timm_repository(name), context)


def open_stock(name: str, context: Context) -> Source:
    """With transformers' classes, even if the model brings code of its own."""
    return open_pretrained(name, context, is_stock=True)


def open_pretrained(location: str | Path, context: Context, is_stock: bool = False) -> Source:
    given = str(location)
    name, title = locations.at_revision(given), Path(given).resolve().name if Path(given).is_dir() else f"hf:{given}"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    load = functools.partial(_load, is_stock=is_stock)
    processor_configs = () if is_stock else PROCESSOR_CONFIGS
    refuse_own_code(name, processor_configs)
    if Path(name).is_dir() and (graph := locations.graph_in(Path(name))):
        return _open_graph(graph, name, title, context)
    if file_at_hand(name, "adapter_config.json"):
        model, loading, base = load_merged(name, load)
        has_processor = any(find_file(name, file) for file in ("tokenizer_config.json", "preprocessor_config.json"))
        refuse_own_code(base, () if has_processor else processor_configs)
        return _open_model(model, loading, name, name if has_processor else base, title, context)
    try:
        model, loading = load(name)
    except InputError as error:
        lacks_weights = "does not appear to have a file named" in str(error.__cause__)
        if not lacks_weights or Path(name).is_dir() or not (graph := locations.graph_on_hub(name)):
            raise
        return _open_graph(graph, name, title, context)
    return _open_model(model, loading, name, name, title, context)


def _sentence_settings(name: str, head: str, config: Any) -> SentenceSettings | None:
    """Offline, a model whose head settles its task does without them, as it does in transformers."""
    try:
        return read_sentence_settings(name)
    except UnreachableFile:
        if may_be_sentence_model(head, config) or file_at_hand(name, "modules.json"):
            raise
        return None


def _open_model(model: Any, loading: dict[str, Any], name: str, processor: str, title: str, context: Context) -> Source:
    config, missing = model.config, loading["missing_keys"]
    settings = None if context.entries else _sentence_settings(name, type(model).__name__, config)
    if not context.entries and processor == name and (kind := retrievers.retriever_kind(settings, config)):
        return _open_retriever(name, kind, title, context)
    has_towers = towers.has_towers(model) and not (context.entries or settings or missing)
    if has_towers and (both := _open_towers(model, processor, title, context)):
        return both
    embeds = settings is not None and bool(settings.modules) and settings.kind == EMBEDDER
    named = (config.architectures or [None])[0]
    if embeds and model.base_model is not model and any(not key.startswith(model.base_model_prefix) for key in missing):
        # The config names the class that it was trained from. `encode` never loads that head, so none was saved.
        model, loading = _load(name, type(model.base_model), is_stock=True)
        config, missing = model.config, loading["missing_keys"]
    notes = check_head(model, named, loading["unexpected_keys"], is_whole=not context.entries and not embeds)
    encoder: ProcessorEncoder | None
    encoder, whole, images = None, model, None
    if embeds:
        encoder, more = sentences.add_embedding(model, name, missing)
        notes += more
    elif settings and settings.modules:
        notes.append(
            f"This {settings.kind} was exported without the modules that follow its transformer: "
            f"{settings.module_names}."
        )
    # Detectors and classifiers have an encoder and a decoder too, and are called like any other model.
    generates = model.can_generate() and not context.entries and not embeds
    if generates and processor == name:
        find_file(name, "generation_config.json")  # Offline, transformers would go on without it.
    if generates and vision_language.takes_images(model):
        limit = _token_limit(config.get_text_config(), model)
        try:
            whole, encoder, images = vision_language.as_entries(model, processor, limit)
        except InputError as error:
            encoder = text_only(processor, limit, str(error))
            notes.append(f"{error} The bundle generates from text only.")
    if generates and config.is_encoder_decoder:
        from modelport.backends.huggingface.seq2seq import as_entries

        whole, more = as_entries(model)
        notes += more
    source = open_module(whole, title, context)
    source.warnings += notes
    source.state = {name: dict(pairs) for name, pairs in whole.state.items()} if isinstance(whole, Model) else {}
    source.check_entry = functools.partial(check_fresh_weights, model, missing)
    source.hints = _hints(type(model).__name__, config, embeds)
    source.token_limit = _token_limit(config, model)
    _add_encoder(source, encoder, processor, config)
    if context.entries:  # It describes the whole model.
        source.assets = {asset: write for asset, write in source.assets.items() if asset != CONFIG}
    if type(source.encoder) is Encoder:
        source.encoder = _without_processor(model, source.token_limit)
    if generates and (config.is_encoder_decoder or model.main_input_name == "input_ids" or images):
        _add_generator(source, model, images)
    if images and isinstance(encoder, VisionLanguageEncoder):
        source.entry_samples = vision_language.entry_samples(encoder, images)
        source.likely_axes = vision_language.size_axes(images)
    if not context.entries:
        source.offer_task = functools.partial(offer_task, source, config, type(model).__name__, model, name, settings)
    return source


def _open_towers(model: Any, name: str, title: str, context: Context) -> Source | None:
    """None for a model that has to be called whole."""
    limit, (processor, _) = _token_limit(model.config.get_text_config(), model), open_processor(name)
    encoder = towers.CaptioningEncoder(processor, max_tokens=limit, location=name)
    if encoder.parts.keys() != {"text", "image"} or not (parts := towers.as_towers(model, encoder)):
        return None
    source = open_module(parts, title, context)
    source.hints = {towers.TEXT_EMBEDS: "embedding", towers.IMAGE_EMBEDS: "embedding", towers.LOGITS: "classes"}
    source.token_limit = limit
    source.likely_axes = frozenset(() if encoder.rules.pads_to_limit else {("input_ids", 1)})
    _add_encoder(source, encoder, name, model.config)
    source.offer_task = functools.partial(towers.offer_task, model, parts.whole, encoder)
    return source


def _open_retriever(name: str, kind: str, title: str, context: Context) -> Source:
    model, encoder, record = retrievers.open_retriever(name, kind)
    source = open_module(model, title, context)
    source.hints = {EMBEDDING: "embedding", retrievers.TOKEN_EMBEDDINGS: "values"}
    source.token_limit = _token_limit(model.config, model)
    _add_encoder(source, encoder, name, model.config)
    reference = functools.partial(retrievers.encode, name, kind)

    def offer(asked: str | None) -> TaskOffer:
        if asked not in (None, record.name):
            raise InputError(f'A {kind} has the task "embed". Leave out --task.')
        return TaskOffer(record, reference, f"{kind}.encode", is_asked=asked is not None)

    source.offer_task = offer
    return source


def _without_processor(model: Any, token_limit: int | None) -> Encoder:
    """It makes up inputs from what the config says."""
    name, config = model.main_input_name, getattr(model.config, "vision_config", model.config)
    if name == "input_ids" and (count := getattr(model.config.get_text_config(), "vocab_size", None)):
        return TokenIdEncoder(count, token_limit)
    if name == "pixel_values":
        side = getattr(config, "image_size", None) or _USUAL_SIDE
        sides = (side, side) if isinstance(side, int) else tuple(side)
        return NoiseEncoder(name, [(1, getattr(config, "num_channels", 3), *sides)] * 2)
    return NoiseEncoder(name, [(1, 16000), (1, 24000)]) if name == "input_values" else Encoder()


def _add_generator(source: Source, model: Any, images: ImageTokens | None) -> None:
    tokenizer = source.encoder.parts.get("text") if isinstance(source.encoder, ProcessorEncoder) else None
    source.reference_generator = PretrainedGenerator(model, tokenizer)
    if not model.config.is_encoder_decoder:
        rules = rules_of(model)
        source.constants |= generation_constants(model, rules, images)
        source.warnings += describe_differences(model, rules)


def _open_graph(graph: Path, name: str, title: str, context: Context) -> Source:
    """A model that was exported already, with its processor beside it."""
    from modelport.backends.onnx.source import open_onnx

    source = open_onnx(graph, context)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        config = transformers.PreTrainedConfig()
    declared = source.entries["forward"].declared
    has_states = declared is not None and "last_hidden_state" in declared.output_names
    head = "Model" if has_states else (config.architectures or [""])[0]
    source.name, source.hints, source.token_limit = title, _hints(head, config, False), _token_limit(config, None)
    _add_encoder(source, None, name, config)
    settings = _sentence_settings(name, head, config)
    source.offer_task = functools.partial(offer_task, source, config, head, None, name, settings)
    return source


def _load(name: str, kind: Any = None, labels: int | None = None, is_stock: bool = False) -> tuple[Any, dict[str, Any]]:
    """`kind` and `labels` are for the base of an adapter, which brings a head of its own."""
    name = locations.at_revision(name)
    torch.manual_seed(0)  # Weights that a checkpoint lacks are drawn at random.
    configs = () if is_stock else (CONFIG,)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if config.model_type == "timm_wrapper":  # Its config names no class, and it has a head if it has classes.
            require("timm", "timm", "A timm model")
            config.architectures = ["TimmWrapperForImageClassification" if config.num_labels else "TimmWrapperModel"]
        kind = kind or getattr(transformers, (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
        if labels not in (None, config.num_labels):
            config.num_labels = labels
        # An entry that returned its KV cache would return an object, and nothing here would feed it back.
        for part in (config, config.get_text_config()):
            if hasattr(part, "use_cache"):
                part.use_cache = False
        loaded: tuple[Any, dict[str, Any]] = kind.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=labels is not None,
        )
    except InputError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            refuse_own_code(name, configs)
        if isinstance(error, ImportError) and "timm" in str(error):
            require("timm", "timm", name)
        raise InputError(
            f"Cannot load the Hugging Face model {name}: {first_line(error).rstrip('.')}. "
            "Check its name, and that its files are whole and can be reached."
        ) from error
    refuse_own_code(name, configs)
    return loaded


def _token_limit(config: Any, model: Any) -> int | None:
    """Where a table of positions has a row for padding, as RoBERTa's has, the positions start after that row."""
    positions: int | None = getattr(config, "max_position_embeddings", None)
    if model is None and positions:
        with torch.device("meta"), contextlib.suppress(Exception):
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    for path, table in model.named_modules() if model is not None and positions else ():
        if path.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return int(len(table.weight) - table.padding_idx - 1)
    return positions


def _hints(head: str, config: Any, embeds: bool) -> dict[str, Hint]:
    """What the model's pipeline takes its outputs for."""
    if embeds:
        return {EMBEDDING: "embedding", "last_hidden_state": "values", "pooler_output": "values"}
    problem = getattr(config, "problem_type", None)
    if "Classification" in head and getattr(config, "num_labels", 0) == 1:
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
        encoder = ProcessorEncoder(processor, labels, source.token_limit, problem=problem, location=name)
    assets: dict[str, Any] = {}
    if encoder:
        source.encoder, assets[PROCESSOR] = encoder, encoder.save
        source.constants |= {TEXT_RULES: dataclasses.asdict(encoder.rules)} if encoder.rules != TextRules() else {}
    elif problem:
        source.encoder = FailedProcessor(problem, labels)
    if problem:
        source.warnings.append(f"{problem} The bundle lacks it.")
    if any(not label.startswith("LABEL_") for label in labels):
        assets["labels.json"] = lambda path: path.write_text(json.dumps(labels, ensure_ascii=False), "utf-8")
    if config.model_type:
        assets[CONFIG] = functools.partial(_save_config, config)
    source.assets = assets


def _save_config(config: Any, path: Path) -> None:
    """Whole, since other libraries have other defaults, but without the folder that it came from."""
    text = config.to_json_string(use_diff=False)
    fields = json.loads(text, object_hook=lambda part: {key: part[key] for key in part if key != "_name_or_path"})
    path.write_text(json.dumps(fields, indent=2), "utf-8")
