"""The text that a model generates for each input. A language model continues a prompt, or answers a chat."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.generation.generator import Generation
from modelport.runtime.generation.options import UNSTATED_ANSWER, GenerationOptions
from modelport.runtime.generation.rules import IDS, TOKENS
from modelport.runtime.tasks.chat import as_messages, is_chat
from modelport.runtime.tasks.kinds.context import Answer, TaskContext, answers_of
from modelport.runtime.tasks.replies import Reply, new_text, stop_test
from modelport.runtime.tasks.rows import left_padded
from modelport.runtime.tasks.texts import as_text

_MOST_ROWS = 8  # Prompts at a time. They share each reading of the weights.
_VARIABLES = "chat_template_kwargs"


def generate(context: TaskContext, items: Sequence[Any], **options: Any) -> list[Answer]:
    if not context.generator.continues_prompt:
        return generate_seq2seq(context, items, options, "generated_text")
    is_whole, variables = options.pop("return_full_text", True), options.pop(_VARIABLES, None)
    settled = context.generator.options(options, is_answer=True)
    prompts, texts = [_prompt(context, item, variables) for item in items], dict[int, list[str]]()
    for numbers in _batches(prompts, context, settled):
        inputs = left_padded([prompts[number] for number in numbers], context.generator.rules.pad)
        generation = _begin(context, inputs, settled)
        rows = iter(generation.finish().tolist())
        for number in numbers:
            own = itertools.islice(rows, settled.num_return_sequences)
            texts[number] = [_text_of(context, row, generation, _is_continued(items[number])) for row in own]
    return [
        Answer([{"generated_text": _whole(item, text) if is_whole else text} for text in texts[number]])
        for number, item in enumerate(items)
    ]


def generate_seq2seq(context: TaskContext, items: Sequence[Any], options: Mapping[str, Any], key: str) -> list[Answer]:
    """The text that an encoder-decoder model generates for each input."""
    settled, rows = context.generator.options(options, is_answer=True), context.reader.read(items)

    def generate_batch(inputs: Tensors) -> Tensors:
        generation = _begin(context, inputs, settled)
        texts = [_text_of(context, row, generation, False) for row in generation.finish().tolist()]
        return {TOKENS: np.array(texts, object).reshape(-1, settled.num_return_sequences)}

    values = context.batches.run(rows, lambda _, outputs: [{key: text} for text in outputs[TOKENS]], generate_batch)
    return answers_of(rows, [each[0] if len(each) == 1 else each for each in values])


def reply_to(context: TaskContext, item: Any, options: Mapping[str, Any]) -> Reply:
    """The new text for one input, as it is generated."""
    given = {name: value for name, value in options.items() if name != _VARIABLES}
    settled = context.generator.options(given | {"num_return_sequences": 1}, is_answer=True)
    if context.generator.continues_prompt:
        inputs = left_padded([_prompt(context, item, options.get(_VARIABLES))], 0)
    else:
        (row,) = context.reader.read([item])
        if row.note:
            raise InputError(
                f"The input is past the model's context: it {row.note.replace('was', 'would be', 1)}. Shorten it."
            )
        inputs = context.batches.stacked([row])
    is_joined = context.generator.continues_prompt and _is_continued(item)
    prompt_tokens = inputs[IDS].shape[1] if IDS in inputs else 0
    # A stop string is left out of a reply, so all of it has to lie in the new text.
    generation = _begin(context, inputs, settled, prompt_tokens if context.generator.continues_prompt else 1)
    return Reply(generation, context.texts.tokenizer, is_joined, prompt_tokens)


def _begin(context: TaskContext, inputs: Tensors, options: GenerationOptions, stops_from: int = 0) -> Generation:
    return context.generator.begin(inputs, options, True, stop_test(context.texts.tokenizer, options.stops, stops_from))


def _text_of(context: TaskContext, row: list[int], generation: Generation, is_joined: bool) -> str:
    """A row that ended before the others is padded, and not always with a token that decodes to nothing."""
    state, tokens = generation.state, np.array([row])
    ends = (end for end in range(state.start + 1, len(row)) if state.ends(tokens[:, :end])[0])
    start = state.start - state.forced
    return new_text(context.texts.tokenizer, row[: next(ends, None)], 0 if is_joined else start, start)


def _prompt(context: TaskContext, item: Any, variables: Any) -> list[int]:
    if not isinstance(variables, Mapping | None):
        raise InputError(f"{_VARIABLES} must be a dict of the chat template's variables.")
    if is_chat(item):
        ids = context.chat_encoder.encode(as_messages(item), variables or {})
    elif isinstance(text := as_text(item), str):
        ids = context.texts.whole_ids(text, adds_special=True)
    else:
        raise InputError("This model continues one text, and was given a pair. Give several texts as a list.")
    if not ids:
        raise InputError("The prompt is empty. Give some text to continue.")
    return ids


def _batches(prompts: Sequence[list[int]], context: TaskContext, options: GenerationOptions) -> list[list[int]]:
    """Prompts go alone if they might meet a limit on the whole length, or a switch that the longest makes for all."""
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]), reverse=True)
    new = options.max_new_tokens or UNSTATED_ANSWER
    config = context.generator.config
    context_length = min([config.context or 1 << 30, *config.rope_switches])
    has_room = not (options.max_length or options.min_length) and len(prompts[order[0]]) + new <= context_length
    size = max(1, _MOST_ROWS // max(options.num_beams, options.num_return_sequences)) if has_room else 1
    return [order[start : start + size] for start in range(0, len(order), size)]


def _is_continued(item: Any) -> bool:
    return not is_chat(item) or as_messages(item)[-1]["role"] == "assistant"


def _whole(item: Any, text: str) -> Any:
    if not is_chat(item):
        return as_text(item) + text  # type: ignore[operator]
    if not _is_continued(item):
        return [*item, {"role": "assistant", "content": text}]
    last = as_messages(item)[-1]
    return [*item[:-1], last | {"content": last["content"] + text}]
