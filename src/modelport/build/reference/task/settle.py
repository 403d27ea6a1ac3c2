"""Settle a source's task: find preprocessing that equals its processor, and hold the answers to what its user calls."""

import dataclasses
import itertools
import math
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelport.build.encoders.processor import ProcessorEncoder
from modelport.build.encoders.vision_language import VisionLanguageEncoder
from modelport.build.reference.session import Session
from modelport.build.reference.task import checks
from modelport.build.reference.task.box_forms import with_box_form
from modelport.build.reference.task.inputs import awkward_inputs, inputs_to_answer
from modelport.build.reference.task.outputs import outputs_for
from modelport.build.reference.task.proposals import are_same_pixels, is_within, letters_of, with_preprocessing
from modelport.build.reference.task.sentence_modules import layer_weights, with_sentence_modules
from modelport.build.reference.task.tiling import with_tiling
from modelport.build.reference.task.vad_model import NO_VAD, copy_vad_model, find_vad_model, needs_vad
from modelport.build.samples.read import Sample
from modelport.build.sources.sentence_settings import EMBEDDING
from modelport.build.sources.source import Source, TaskOffer
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Case
from modelport.runtime.generation.rules import ENCODER, TOKENS, is_encoder_decoder, is_language_model
from modelport.runtime.tasks.chat import ChatTemplate
from modelport.runtime.tasks.chat_tokens import ChatEncoder
from modelport.runtime.tasks.kinds.transcribe import spell
from modelport.runtime.tasks.predictor import TaskPredictor
from modelport.runtime.tasks.processor import ProcessorReader
from modelport.runtime.tasks.readers import Reader, open_reader
from modelport.runtime.tasks.record import (
    EMBEDDING_WEIGHTS,
    IMAGE_TOWER,
    MEL_FILTERS,
    PROCESSOR,
    TEXT_TOWER,
    TOKENIZER,
    AudioPreprocessing,
    ImagePreprocessing,
    TaskRecord,
    TextPreprocessing,
)
from modelport.runtime.tasks.texts import TextReader
from modelport.runtime.tasks.towers import TowerPredictor

_SAMPLES = 4
_SAME_SCORE = 1e-3


@dataclass(frozen=True)
class SettledTask:
    """`ignored` are the inputs that a tokenizer may give, and that the model has no use for."""

    record: TaskRecord | None = None
    warnings: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()


def settle_task(session: Session, signatures: dict[str, Signature], folder: Path) -> SettledTask:
    """A task that the user did not ask for never stops a run."""
    source, offer = session.source, session.source.task
    ignored = _ignored_inputs(source)
    if offer is None:
        return SettledTask(ignored=ignored)
    try:
        with tempfile.TemporaryDirectory(dir=folder) as assets, warnings.catch_warnings(action="ignore"):
            settle = _settle_towers if offer.record.towers else _settle
            record, notes = settle(session, offer, signatures, Path(assets))
    except Exception as error:
        reason = f'The task "{offer.record.name}" cannot be set up: {first_line(error, 900).rstrip(".")}.'
        if offer.is_asked:
            raise InputError(reason) from error
        return SettledTask(None, (f"{reason} The bundle takes and gives tensors only.",), ignored)
    return SettledTask(record, tuple(notes), ignored)


def _ignored_inputs(source: Source) -> tuple[str, ...]:
    if not isinstance(source.encoder, ProcessorEncoder) or "text" not in source.encoder.parts:
        return ()
    taken = {name for entry in source.entries.values() for name in entry.whole_parameters()}
    more = sorted(source.encoder.input_names) if isinstance(source.encoder, VisionLanguageEncoder) else []
    given = dict.fromkeys(["token_type_ids", "special_tokens_mask", "offset_mapping", *more])
    return tuple(name for name in given if name not in taken)


def write_task_assets(source: Source, record: TaskRecord, assets: Path) -> list[str]:
    if record.sound and record.sound.frame and isinstance(source.encoder, ProcessorEncoder):
        np.save(assets / MEL_FILTERS, np.ascontiguousarray(source.encoder.parts["audio"].mel_filters.T, np.float32))
        return [MEL_FILTERS, *(copy_vad_model(assets) if needs_vad(record) else ())]
    if record.embedding and "linear" in record.embedding.layers and isinstance(source.encoder, ProcessorEncoder):
        assert source.encoder.location is not None
        weights: dict[str, Any] = layer_weights(source.encoder.location)
        np.savez(assets / EMBEDDING_WEIGHTS, **weights)
        return [EMBEDDING_WEIGHTS]
    return []


def _settle(
    session: Session, offer: TaskOffer, signatures: dict[str, Signature], assets: Path
) -> tuple[TaskRecord, list[str]]:
    source, record = session.source, offer.record
    is_prompted = is_language_model(signatures, source.constants) and record.name == "generate"
    is_generated = is_prompted or is_encoder_decoder(signatures, source.constants)
    if len(signatures) > 1 and not is_generated:
        raise InputError("the model has several entries. Pick one with --entry")
    if is_generated and record.name not in ("generate", "transcribe"):
        raise InputError('the model generates text. Use the task "generate"')
    entry = ENCODER if is_generated and not is_prompted else next(iter(signatures))
    signature, encoder = signatures[entry], source.encoder
    if record.name in ("embed", "rerank") and isinstance(encoder, ProcessorEncoder) and encoder.medium == "text":
        record = with_sentence_modules(record, encoder, signature, EMBEDDING in source.hints)
    is_open = record.name == "detect"  # Its outputs' values decide which are read.
    outputs = (TOKENS,) if is_generated else record.outputs if is_open else outputs_for(record, signature)
    is_part = (entry == ENCODER and is_generated) or (source.task is not None and source.task.record.towers is not None)
    samples = list(itertools.islice(session.samples(None if is_part else entry), _SAMPLES))
    record = _with_medium(dataclasses.replace(record, outputs=outputs), source, signature, samples[0].kind)
    checks.check_medium(record)
    own = [sample.data for sample in samples if sample.kind == record.medium]
    for name, write in source.assets.items():
        write(assets / name)

    notes, theirs = [], None
    if isinstance(source.encoder, ProcessorEncoder):
        theirs = ProcessorReader(source.encoder, record.medium, signature)
    items = [*own, *awkward_inputs(record.medium, source.encoder.sample_rate)]
    matching = (each for each in _variants(record, source) if _reads_alike(each, source, assets, theirs, items))
    if matched := next(matching, None):
        record = matched
    elif isinstance(source.encoder, ProcessorEncoder):
        kind = type(source.encoder.parts[record.medium]).__name__
        notes.append(f"modelport cannot do what {kind} does by itself, so predict needs transformers, and uses that.")
    else:
        raise InputError("its preprocessing is unknown. Describe it in the model file's get_task()")
    if isinstance(source.encoder, ProcessorEncoder) and record.name in ("transcribe", "generate"):
        record = _with_decoding(record, source.encoder.parts["text"], assets)
    if is_prompted and isinstance(source.encoder, ProcessorEncoder) and record.text is None:
        raise InputError("its tokenizer is not one that the tokenizers library runs")
    if is_prompted and isinstance(source.encoder, VisionLanguageEncoder):
        return with_tiling(record, source.encoder, source.constants, assets)
    if is_prompted and isinstance(source.encoder, ProcessorEncoder):
        return _with_chat(record, source.encoder.parts["text"], assets)
    if is_generated:
        return record, notes + ([NO_VAD] if needs_vad(record) and not find_vad_model() else [])
    # An image's pixels may be a level apart, which would hide a small fault in what follows.
    reader = theirs if record.medium == "image" else None
    write_task_assets(source, record, assets)
    is_described = source.offer_task is None or isinstance(session.ref.task, Mapping) or bool(session.ref.tokenizer)
    if record.name == "detect":
        record, guessed = _with_boxes(offer, record, source, entry, signature, assets, own)
        notes += guessed
    record = _check_tensors(record, source, entry, signature, assets, samples, is_described)
    record, more = _check_answers(offer, record, source, entry, signature, assets, reader, own)
    if offer.reference and record.embedding and not record.embedding.is_dense:
        _check_roles(offer, TaskPredictor(record, assets, signature, source.entries[entry]))
    return record, notes + more


def _settle_towers(
    session: Session, offer: TaskOffer, signatures: dict[str, Signature], assets: Path
) -> tuple[TaskRecord, list[str]]:
    """Each tower by itself, and then both, by the labels that they give an image."""
    source, towers = session.source, offer.record.towers
    assert towers is not None and offer.reference is not None and isinstance(source.encoder, ProcessorEncoder)
    text, notes = _settle(session, TaskOffer(towers.text), {TEXT_TOWER: signatures[TEXT_TOWER]}, assets)
    record, more = _settle(session, TaskOffer(offer.record), {IMAGE_TOWER: signatures[IMAGE_TOWER]}, assets)
    record = dataclasses.replace(record, towers=dataclasses.replace(towers, text=text))
    reader = ProcessorReader(source.encoder, "image", signatures[IMAGE_TOWER])
    predictor = TowerPredictor(record, assets, signatures[IMAGE_TOWER], source.entries[IMAGE_TOWER], reader)
    predictor.text_tower = TaskPredictor(text, assets, signatures[TEXT_TOWER], source.entries[TEXT_TOWER])
    images, options = awkward_inputs("image", None)[:1], {"candidate_labels": ["a mosaic", "Two DOGS, asleep", "x"]}
    if not is_same_answer(
        [each.value for each in predictor.answers(images, options)], offer.reference(images, **options)
    ):
        raise InputError(f"modelport's answers are not those of {offer.title}")
    return record, notes + more


def _with_medium(record: TaskRecord, source: Source, signature: Signature, sampled: str) -> TaskRecord:
    """The record with its medium, and the input that this feeds."""
    names = signature.input_names
    if record.preprocessing or record.feeds:
        return record
    if isinstance(source.encoder, ProcessorEncoder):
        medium = source.encoder.medium
        feeds = next((name for name in names if name in source.encoder.parts[medium].model_input_names[:1]), names[0])
        return dataclasses.replace(record, medium=medium, feeds=feeds)
    rate = source.constants.get("sample_rate")
    if sampled == "audio" and not rate:
        raise InputError("the model's sample rate is unknown. Give --sample-rate")
    if sampled not in ("audio", "image"):
        raise InputError("its preprocessing is unknown. Give --tokenizer, images or audio as samples, or get_task()")
    audio = AudioPreprocessing(rate) if rate and sampled == "audio" else None
    return dataclasses.replace(record, medium="audio" if audio else "image", feeds=names[0], sound=audio)


def _variants(record: TaskRecord, source: Source) -> Iterator[TaskRecord]:
    if record.preprocessing:
        yield record
    elif isinstance(source.encoder, ProcessorEncoder):
        yield from with_preprocessing(record, source.encoder)
    else:
        # As samples are read for a model that brings no processor.
        declared = next(iter(source.entries.values())).declared
        shape: Sequence[Any] = declared.inputs[0].shape if declared else (1, 3, "height", "width")
        is_last = shape[1] not in (1, 3)
        channels, *size = (shape[3], *shape[1:3]) if is_last else shape[1:]
        fixed: Any = tuple(size) if all(isinstance(each, int) for each in size) else None
        config = ImagePreprocessing(fixed, resample=3, channels="L" if channels == 1 else "RGB", channels_last=is_last)
        yield dataclasses.replace(record, picture=config)


def _reads_alike(record: TaskRecord, source: Source, assets: Path, theirs: Reader | None, items: Sequence[Any]) -> bool:
    if theirs is None:
        return True  # The samples were read by this very preprocessing.
    if record.text and not (assets / TOKENIZER).is_file():
        return False
    write_task_assets(source, record, assets)
    ours = open_reader(record, assets, Signature(()))

    def is_alike(got: Array, wanted: Array) -> bool:
        if record.picture:
            return are_same_pixels(got, wanted, record.picture)
        return is_within(got, wanted, _SAME_SCORE, _SAME_SCORE / 10)

    for item in items:
        got, wanted = ours.read([item])[0].inputs, theirs.read([item])[0].inputs
        if not all(name in got and is_alike(got[name], array) for name, array in wanted.items()):
            return False
    return True


def _with_decoding(record: TaskRecord, tokenizer: Any, assets: Path) -> TaskRecord:
    """Tried on made-up tokens, since a model may say nothing of its samples."""
    if record.outputs == (TOKENS,):
        ids = tokenizer("Well, isn't  that naïve? 3.5 of them .")["input_ids"]
        ours = TextReader(TextPreprocessing(), assets / TOKENIZER, "").tokenizer.decode(ids, skip_special_tokens=True)
        theirs = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    else:
        record = dataclasses.replace(record, labels=letters_of(tokenizer))
        ids = np.random.default_rng(0).permutation(len(record.labels)).repeat(2).tolist()
        ours, theirs = spell(record.labels, ids), tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if ours != theirs:
        raise InputError(f"modelport does not turn tokens into text as {type(tokenizer).__name__} does")
    return record


def _with_chat(record: TaskRecord, tokenizer: Any, assets: Path) -> tuple[TaskRecord, list[str]]:
    if not tokenizer.chat_template:
        return record, []
    said = (("user", "Is 2 < 3? Sag's mir."), ("assistant", "Yes."), ("user", " Why?\n"))
    messages = [{"role": role, "content": content} for role, content in said]
    try:
        texts = TextReader(TextPreprocessing(), assets / TOKENIZER, "")
        ours = ChatEncoder(ChatTemplate(assets / PROCESSOR), texts.whole_tokenizer).encode(messages, {})
        if ours != tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]:
            raise InputError("it gives other tokens than in transformers")
    except Exception as error:
        return record, [f"The bundle cannot chat, since its template fails: {first_line(error, 150)}"]
    return dataclasses.replace(record, chats=True), []


def _with_boxes(
    offer: TaskOffer,
    record: TaskRecord,
    source: Source,
    entry: str,
    signature: Signature,
    assets: Path,
    samples: Sequence[Any],
) -> tuple[TaskRecord, list[str]]:
    alone, reader = dataclasses.replace(record, joins="never"), open_reader(record, assets, signature)
    rows = reader.read(samples or inputs_to_answer(record, [], None)[0])
    fed = [checks.model_inputs(alone, signature, row) for row in rows]
    return with_box_form(record, offer.boxes, [Case(each, source.entries[entry](each)) for each in fed])


def _check_tensors(
    record: TaskRecord,
    source: Source,
    entry: str,
    signature: Signature,
    assets: Path,
    samples: Sequence[Sample],
    is_described: bool,
) -> TaskRecord:
    """A task that `is_described` by hand has no pipeline to be compared with, so more of it is checked here."""
    call, encoder = source.entries[entry], source.encoder
    own = [sample.data for sample in samples if sample.kind == record.medium]
    items = inputs_to_answer(record, own, encoder.sample_rate)[0]
    reader = open_reader(record, assets, signature)
    alone = dataclasses.replace(record, joins="never")
    inputs = checks.model_inputs(alone, signature, reader.read(items[:1])[0])
    if is_described and record.medium == "text" and isinstance(encoder, ProcessorEncoder):
        checks.check_token_ids(encoder.parts["text"], record.feeds, inputs, call)
    outputs = call(inputs)
    if not record.boxes:  # Those were held to the outputs as they were found.
        checks.check_outputs(record, inputs, outputs)
    if record.name == "segment" and (record.squash == "sigmoid" or checks.count_classes(record, outputs) == 1):
        record = dataclasses.replace(record, threshold=0.0 if record.squash == "sigmoid" else 0.5)
    if not is_described:
        return record
    has_own_letters = record.name == "transcribe" and isinstance(encoder, ProcessorEncoder)
    if not record.boxes and not has_own_letters:
        checks.check_labels(record, outputs)
    if not record.boxes:
        checks.check_scores(record, inputs, outputs, call)
    if record.picture:
        given = call.bind((sample.name, sample.data) for sample in samples if sample.kind == "arrays")
        checks.check_sample_range(record.picture, [each[record.feeds] for each in given])
        has_any_size = record.picture.short or (record.picture.letterbox and record.picture.letterbox.stride)
        for row in reader.read(awkward_inputs("image", None)) if has_any_size else ():
            checks.model_inputs(alone, signature, row)
    return record


def _check_answers(
    offer: TaskOffer,
    record: TaskRecord,
    source: Source,
    entry: str,
    signature: Signature,
    assets: Path,
    reader: Reader | None,
    samples: Sequence[Any],
) -> tuple[TaskRecord, list[str]]:
    """Also finds how inputs may be joined into batches without changing their answers."""
    items, options = inputs_to_answer(record, samples, source.encoder.sample_rate)

    def predict(variant: TaskRecord) -> list[Any]:
        predictor = TaskPredictor(variant, assets, signature, source.entries[entry], reader)
        return [each.value for each in predictor.answers(items, options)]

    alone, notes = dataclasses.replace(record, joins="never"), []
    ours = predict(alone)
    if offer.reference:
        try:
            wanted = offer.reference(items, **options)
        except Exception as error:
            notes.append(f"predict was not compared with {offer.title}, which fails: {first_line(error)}")
        else:
            # Libraries decide between these by rules of their own.
            others = (dataclasses.replace(alone, squash=each) for each in ("sigmoid", "none") if each != record.squash)
            if not is_same_answer(ours, wanted):
                fitting = next((each for each in others if is_same_answer(predict(each), wanted)), None)
                if fitting is None:
                    raise InputError(f"modelport's answers are not those of {offer.title}")
                alone, ours = fitting, wanted
    padded, batched = dataclasses.replace(alone, joins="padded"), dataclasses.replace(alone, joins="batched")
    if record.boxes and not record.boxes.has_batch_axis:
        return alone, notes
    for joined in (padded, batched) if record.medium == "text" else (batched,):
        try:
            if is_same_answer(predict(joined), ours):
                return joined, notes
        except Exception:  # The model takes no such batch.
            continue
    return alone, notes


def _check_roles(offer: TaskOffer, predictor: TaskPredictor) -> None:
    """A retriever may cut, expand and mask queries and documents each in its own way."""
    assert offer.reference is not None
    texts = [each for each in awkward_inputs("text", None) if isinstance(each, str)]
    for options in ({}, {"prompt_name": "query"}, {"prompt_name": "document"}):
        if not is_same_answer(
            [each.value for each in predictor.answers(texts, options)], offer.reference(texts, **options)
        ):
            raise InputError(
                f"modelport's answers for a {options.get('prompt_name', 'text')} are not those of {offer.title}"
            )


def is_same_answer(ours: Any, theirs: Any) -> bool:
    """Near ties may change places in a ranking, and the edge of a box or a mask may move by a pixel."""
    if isinstance(ours, dict):
        if "box" in ours and isinstance(theirs, dict) and "box" in theirs:
            if any(abs(ours["box"][edge] - theirs["box"][edge]) > 1 for edge in ours["box"]):
                return False
            ours = ours | {"box": theirs["box"]}
        has_same_keys = isinstance(theirs, dict) and ours.keys() == theirs.keys()
        return has_same_keys and all(is_same_answer(ours[key], theirs[key]) for key in ours)
    if isinstance(ours, list):
        if not isinstance(theirs, list | np.ndarray) or len(ours) != len(theirs):
            return False
        is_ranking = all(isinstance(each, dict) and "label" in each for each in ours) and len(ours) > 1
        if is_ranking and not isinstance(theirs[0], list):
            by_label = defaultdict(list)
            for other in (each for each in theirs if isinstance(each, dict)):
                by_label[other.get("label")].append(other)
            return all(any(is_same_answer(each, other) for other in by_label[each["label"]]) for each in ours)
        return all(map(is_same_answer, ours, theirs))
    if isinstance(ours, np.ndarray | np.floating | float):
        scale = float(np.abs(ours).max())
        return np.shape(ours) == np.shape(theirs) and np.allclose(
            ours, theirs, rtol=0, atol=_SAME_SCORE * max(scale, 1e-2)
        )
    if hasattr(ours, "getpixel"):
        moved = np.count_nonzero(np.asarray(ours) != np.asarray(theirs)) if ours.size == theirs.size else math.inf
        return bool(moved <= math.sqrt(math.prod(ours.size)))
    return bool(ours == theirs)
