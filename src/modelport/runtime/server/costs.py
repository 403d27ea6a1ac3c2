"""What a request for a task will cost, by its inputs' sizes and its options. The estimates are high."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelport.runtime.generation.rules import TOKENS
from modelport.runtime.server.limits import MOST_CHARACTERS
from modelport.runtime.tasks.predictor import CHARACTERS_AT_A_TIME, TaskPredictor

CHARACTERS_PER_TOKEN = 4
TOKENIZER_BYTES = 400  # For each character of the texts that it has in hand.
_ROW_BYTES = 32  # For each character, once it is tokenized.
_RECORD_BYTES = 400  # Of a label with its score, an entity or a box.
_VECTOR_BYTES = 32 << 10
_WIDE_BYTES = 1 << 20  # Of a sparse vector, or of the vectors of all a text's tokens.
_MOST_BOXES = 1000
_WINDOW_CHARACTERS, _MOST_SPANS = 256, 384 * 384
DECODING_BYTES, _TENSOR_BYTES = 20, 24  # For each pixel.
_RESIZED_BYTES, _IMAGES_AT_A_TIME = 8 << 20, 32
_IMAGE_TOKENS, _PIXELS_PER_TOKEN = 128, 8000
_SECOND_BYTES, _SECOND_TOKENS = 1 << 20, 50
_GENERATED_ROWS = 16


@dataclass(frozen=True)
class Cost:
    """`tokens` stand for time: an image or a second of audio counts as those that take about as long."""

    tokens: int
    memory: int


def largest(options: Mapping[str, Any], *names: str) -> int:
    """The highest whole number among these options, or 1. The task itself refuses any other value."""
    more = options.get("generate_kwargs")
    places = (options, more) if isinstance(more, dict) else (options,)
    return max([1, *(value for place in places for name in names if isinstance(value := place.get(name), int))])


def count_rows(options: Mapping[str, Any]) -> int:
    """The rows that the model runs for each input."""
    labels = options.get("candidate_labels")
    count = labels.count(",") + 1 if isinstance(labels, str) else len(labels) if isinstance(labels, list) else 1
    return count * largest(options, "num_beams", "num_return_sequences")


def cost_of(predictor: TaskPredictor, sizes: Sequence[float], options: Mapping[str, Any], option_bytes: int) -> Cost:
    """`sizes` are each input's characters, pixels or seconds."""
    record, rows, count, total = predictor.record, count_rows(options), len(sizes), int(sum(sizes))
    if record.medium == "text":
        total += count * option_bytes
        in_hand = CHARACTERS_AT_A_TIME + MOST_CHARACTERS
        tokenized = in_hand if record.name in ("entities", "answer") else MOST_CHARACTERS
        tokens = rows * (count + total // CHARACTERS_PER_TOKEN)
        memory = TOKENIZER_BYTES * min(total, tokenized) + _ROW_BYTES * min(rows * total, in_hand)
    elif record.medium == "image":
        is_resized = record.picture and (record.picture.size or record.picture.short)
        biggest = int(max(sizes, default=0))
        tokens = count * _IMAGE_TOKENS + total // _PIXELS_PER_TOKEN
        each = _RESIZED_BYTES if is_resized else max(_RESIZED_BYTES, _TENSOR_BYTES * biggest)
        memory = DECODING_BYTES * biggest + each * min(count, _IMAGES_AT_A_TIME)
    else:
        tokens, memory = _SECOND_TOKENS * (count + total), _SECOND_BYTES * (count + total)
    if record.outputs == (TOKENS,):
        memory += _generation_bytes(predictor, count, options)
    return Cost(tokens, memory + _answer_bytes(predictor, count * rows, total, options))


def _answer_bytes(predictor: TaskPredictor, count: int, total: int, options: Mapping[str, Any]) -> int:
    record = predictor.record
    if record.name == "segment":
        return total * (len(record.labels) + 2)
    if record.name == "answer":
        spans = min(2 * largest(options, "top_k") + 10, _MOST_SPANS)
        return _RECORD_BYTES * spans * (count + total // _WINDOW_CHARACTERS)
    by_task = {
        "embed": count * (_VECTOR_BYTES if not record.embedding or record.embedding.is_dense else _WIDE_BYTES),
        "entities": _RECORD_BYTES * total // CHARACTERS_PER_TOKEN,
        "classify": count * _RECORD_BYTES * max(1, len(record.labels)),
        "detect": count * _RECORD_BYTES * _MOST_BOXES,
    }
    return by_task.get(record.name, count * _VECTOR_BYTES)


def _generation_bytes(predictor: TaskPredictor, count: int, options: Mapping[str, Any]) -> int:
    """For an encoder-decoder model, which generates for a batch of inputs at a time."""
    generator, text = predictor.context.generator, predictor.record.text
    length = max(largest(options, "max_new_tokens", "max_length"), min(generator.rules.max_length, 1024))
    beams = max(count_rows(options), generator.config.defaults.get("num_beams", 1))
    rows = max(beams, min(count * beams, _GENERATED_ROWS))
    return generator.count_bytes(rows, (text and text.limit) or length, length)
