"""The text that a model generates for each input. A language model continues a prompt, or answers a chat."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelport.runtime.core.errors import ContextError, InputError
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.generation.continuous import finish_together
from modelport.runtime.generation.loop import Generation
from modelport.runtime.generation.options import LIMITS, GenerationOptions
from modelport.runtime.generation.rules import IDS, TOKENS
from modelport.runtime.rpc.memory import default_memory_limit
from modelport.runtime.tasks.chat import as_messages, is_chat, plain_data
from modelport.runtime.tasks.image_chat import user_turn
from modelport.runtime.tasks.json_schema import SchemaConstraint
from modelport.runtime.tasks.kinds.context import Answer, TaskContext, answers_of
from modelport.runtime.tasks.record import TaskRecord
from modelport.runtime.tasks.replies import Reply, new_text, stop_test
from modelport.runtime.tasks.texts import as_text

LONGEST_REPLY = 32768  # Tokens.
_VARIABLES, _SCHEMA, IS_WHOLE = "chat_template_kwargs", "json_schema", "return_full_text"
QUESTION = "text"  # With this option, each input is an image.
# By its form alone, since a server must not tell which files it has.
_NAMES_AN_IMAGE = re.compile(
    r"data:image/.*|(\S+|(/|\./|~/|[a-z]:\\)[^\n]*)\.(jpe?g|png|webp|bmp|gif|tiff?|avif)", re.I | re.S
)
_FEW_BEAMS = 8
_MACHINE_SHARE = 8  # The KV caches of a list's prompts take one part in so many of the memory.


@dataclass(frozen=True)
class TokenIds:
    """A prompt that its caller has tokenized."""

    ids: Sequence[int]


@dataclass(frozen=True)
class Prompt:
    """An input that has been read, and is ready to be answered. It has `length` tokens, if it is text.

    The generation adds at most `new_tokens`, and is then `longest`. If it `is_open`, nothing has set that limit.
    """

    item: Any
    inputs: Tensors
    length: int
    options: GenerationOptions
    schema: Any
    is_whole: bool
    longest: int
    new_tokens: int
    is_open: bool


def generate(context: TaskContext, items: Sequence[Any], **options: Any) -> list[Answer]:
    generator = context.generator
    if not generator.continues_prompt:
        return generate_seq2seq(context, items, options, "generated_text")
    items, options = as_chats(context.record, items, options)
    prompts = [read_prompt(context, item, options) for item in items]
    sizes = [generator.count_bytes(each.options.rows, each.length, each.longest) for each in prompts]
    begun = (begin(context, prompt) for prompt in prompts)
    finished = finish_together(begun, default_memory_limit() // _MACHINE_SHARE // max(sizes))
    return [answer_of(context, *each) for each in zip(prompts, finished, strict=True)]


def with_question(record: TaskRecord, options: Mapping[str, Any]) -> dict[str, Any]:
    """To a vision-language model, the command line's "prompt" is the question about each image."""
    renamed = {"prompt": QUESTION} if record.tiling else {}
    return {renamed.get(name, name): value for name, value in options.items()}


def as_chats(
    record: TaskRecord, items: Sequence[Any], options: Mapping[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Images that come with a question, as chats whose answers are only the new text. Other items stay as they are."""
    others = {name: value for name, value in options.items() if name != QUESTION}
    if record.tiling is None or QUESTION not in options:
        return items, dict(options)
    return [user_turn(item, options[QUESTION]) for item in items], {IS_WHOLE: False} | others


def generate_seq2seq(context: TaskContext, items: Sequence[Any], options: Mapping[str, Any], key: str) -> list[Answer]:
    """The text that an encoder-decoder model generates for each input."""
    settled, rows = context.generator.options(options, is_answer=True), context.reader.read(items)

    def generate_batch(inputs: Tensors) -> Tensors:
        generation = context.generator.begin(inputs, settled, True, stop_test(context.texts.tokenizer, settled.stops))
        texts = [_text_of(context, row, generation, False) for row in generation.finish().tolist()]
        return {TOKENS: np.array(texts, object).reshape(-1, settled.num_return_sequences)}

    def finish(_: Any, outputs: Tensors) -> list[dict[str, str]]:
        return [{key: text} for text in outputs[TOKENS]]

    # What a seed draws would depend on the other inputs, and many beams fill a batch by themselves.
    is_alone = (settled.do_sample and settled.seed is not None) or settled.rows > _FEW_BEAMS
    parts = [[row] for row in rows] if is_alone else [rows]
    values = [each for part in parts for each in context.batches.run(part, finish, generate_batch)]
    return answers_of(rows, [each[0] if len(each) == 1 else each for each in values])


def read_prompt(context: TaskContext, item: Any, options: Mapping[str, Any], is_reply: bool = False) -> Prompt:
    """A reply is one text. That to a chat runs to its end, unless the options or the model's config set a length."""
    generator = context.generator
    given = {name: value for name, value in options.items() if name not in (_VARIABLES, _SCHEMA, IS_WHOLE)}
    if is_reply:
        given["num_return_sequences"] = 1
    if options.get(_SCHEMA) is not None and given.get("num_beams") is None:
        given["num_beams"] = 1
    limits = [place.get(name) for place in (given, generator.config.defaults) for name in LIMITS]
    is_open = is_reply and is_chat(item) and limits == [None] * len(limits)
    if is_open:
        given["max_new_tokens"] = LONGEST_REPLY
    settled = generator.options(given, is_answer=True)
    if options.get(_SCHEMA) is not None and (settled.num_beams > 1 or settled.eos_token_id is not None):
        raise InputError("json_schema goes with neither beams nor eos_token_id. Leave one out.")
    if generator.continues_prompt:
        inputs = _inputs_of(context, item, options.get(_VARIABLES))
    else:
        (row,) = context.reader.read([item])
        if row.note:
            loss = row.note.replace("was", "would be", 1)
            raise ContextError(f"The input is past the model's context: it {loss}. Shorten it.")
        inputs = context.batches.stacked([row])
    length = inputs[IDS].shape[1] if IDS in inputs else 0
    longest, new_tokens = generator.lengths(inputs, settled)
    schema, is_whole = options.get(_SCHEMA), options.get(IS_WHOLE, True)
    return Prompt(item, inputs, length, settled, schema, is_whole, longest, new_tokens, is_open)


def begin(context: TaskContext, prompt: Prompt, stops_from: int = 0) -> Generation:
    options = prompt.options
    is_finished = stop_test(context.texts.tokenizer, options.stops, stops_from)
    generation = context.generator.begin(prompt.inputs, options, True, is_finished)
    if prompt.schema is not None:
        constraint = SchemaConstraint(context.vocabulary, prompt.schema, options.rows)
        generation.state = dataclasses.replace(generation.state, constrain=constraint)
    return generation


def answer_of(context: TaskContext, prompt: Prompt, finished: Generation) -> Answer:
    item = prompt.item
    texts = [_text_of(context, row, finished, _is_continued(item)) for row in finished.tokens.tolist()]
    return Answer([{"generated_text": _whole(item, text) if prompt.is_whole else text} for text in texts])


def reply_to(context: TaskContext, prompt: Prompt) -> Reply:
    """The new text for one input, as it is generated."""
    continues = context.generator.continues_prompt
    # A stop string is left out of a reply, so all of it has to lie in the new text.
    generation = begin(context, prompt, prompt.length if continues else 1)
    return Reply(generation, context.texts.tokenizer, continues and _is_continued(prompt.item))


def _text_of(context: TaskContext, row: list[int], generation: Generation, is_joined: bool) -> str:
    """A row that ended before the others is padded, and not always with a token that decodes to nothing."""
    state, tokens = generation.state, np.array([row])
    ends = (end for end in range(state.start + 1, len(row)) if state.ends(tokens[:, :end])[0])
    start = state.start - state.forced
    return new_text(context.texts.tokenizer, row[: next(ends, None)], 0 if is_joined else start, start)


def _inputs_of(context: TaskContext, item: Any, variables: Any) -> Tensors:
    if not isinstance(variables, Mapping | None):
        raise InputError(f"{_VARIABLES} must be a dict of the chat template's variables.")
    if is_chat(item) and context.record.tiling:
        return context.image_chat_encoder.encode(item, variables or {})
    if isinstance(item, TokenIds):
        ids = item.ids
    elif is_chat(item):
        ids = context.chat_encoder.encode(as_messages(item), variables or {})
    elif context.record.tiling and (not isinstance(item, str) or _NAMES_AN_IMAGE.fullmatch(item)):
        raise InputError('Say what to do with an image, as in predict(image, text="Describe it."), or give a chat.')
    elif isinstance(text := as_text(item), str):
        ids = context.texts.whole_ids(text, adds_special=True)
    else:
        raise InputError("This model continues one text, and was given a pair. Give several texts as a list.")
    if not ids:
        raise InputError("The prompt is empty. Give some text to continue.")
    return {IDS: np.array([ids], np.int64)}


def _is_continued(item: Any) -> bool:
    return not is_chat(item) or plain_data(item[-1])["role"] == "assistant"


def _whole(item: Any, text: str) -> Any:
    if not is_chat(item):
        return as_text(item) + text  # type: ignore[operator]
    if not _is_continued(item):
        return [*item, {"role": "assistant", "content": text}]
    last = as_messages(item[-1:])[0]
    return [*item[:-1], last | {"content": last["content"] + text}]
