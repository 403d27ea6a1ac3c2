"""One bundle's task, answered in the scheduler."""

import base64
import binascii
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.generation.rules import TOKENS
from modelport.runtime.server.costs import cost_of, count_rows, largest
from modelport.runtime.server.limits import MOST_CHARACTERS, MOST_PIXELS, Refused, ServerLimits, check_size
from modelport.runtime.server.scheduler import Job
from modelport.runtime.server.sequences import answer_prompts
from modelport.runtime.server.ticket import TICKET
from modelport.runtime.tasks.chat import is_chat
from modelport.runtime.tasks.kinds.context import Answer
from modelport.runtime.tasks.plain import json_bytes
from modelport.runtime.tasks.predictor import TaskPredictor
from modelport.runtime.tasks.texts import as_text, count_characters
from modelport.runtime.tasks.towers import TowerPredictor

_MOST_NEW_TOKENS = 1024
_BASE64_CHUNK = 1 << 20


class TaskRoutes:
    """`note_size` is told the inputs of each call of the model."""

    def __init__(
        self, predictor: TaskPredictor | None, name: str, limits: ServerLimits, note_size: Callable[[float], None]
    ) -> None:
        self.name, self.limits, self.note_size = name, limits, note_size
        self._known = predictor
        self._text_tower = predictor.text_tower if isinstance(predictor, TowerPredictor) else None
        if predictor:
            _open_tokenizers(self._text_tower or predictor)

    @property
    def predictor(self) -> TaskPredictor:
        if self._known is None:
            raise Refused(404, f"This model has no task, so it takes only tensors, at /v2/models/{self.name}/infer.")
        return self._known

    def does(self, task: str | None, medium: str | None) -> bool:
        """None stands for any."""
        records = [each.record for each in (self._known, self._text_tower) if each]
        return any(task in (None, each.name) and medium in (None, each.medium) for each in records)

    async def answer(self, items: Sequence[Any], options: dict[str, Any], are_texts: bool = False) -> list[Answer]:
        """For a model of two towers, a string is a text unless it is a data URL, or has labels to be given."""
        ticket, predictor = TICKET.get(), self.predictor
        is_plain = (isinstance(item, str) and not item.startswith("data:image/") for item in items)
        if self._text_tower and (are_texts or ("candidate_labels" not in options and all(is_plain))):
            predictor = self._text_tower
        rows = len(items) * count_rows(options)
        check_size(max(rows, len(items)), self.limits.inputs, "inputs")
        check_size(largest(options, "max_new_tokens", "max_length"), _MOST_NEW_TOKENS, "new tokens to generate")
        settings = await ticket.read(lambda: json_bytes(options))
        check_size(len(settings), MOST_CHARACTERS, "characters of parameters")
        sizes: Sequence[float]
        if predictor.record.medium == "text":
            items, sizes = await ticket.read(lambda: read_texts(items))
        else:
            items, sizes = await ticket.run(functools.partial(self._save_files, items, ticket.folder()))
        if predictor.continues_prompt:
            return await answer_prompts(predictor.context, items, options, self.note_size)
        cost = cost_of(predictor, sizes, options, len(settings))
        ticket.reserve(cost.memory)
        # A generation's answer must not depend on its company, and a recording could not be dropped by itself.
        key = None if predictor.record.outputs == (TOKENS,) else (predictor, settings)
        job = Job(ticket.account, functools.partial(self._run, predictor, options), items, cost.tokens, rows, key)
        try:
            answers: list[Answer] = await ticket.submit(job)
        except InputError as error:
            if predictor.record.medium == "text":
                raise
            raise type(error)(str(error).replace(f"{ticket.folder()}/", "")) from None
        return answers

    def _run(
        self, predictor: TaskPredictor, options: dict[str, Any], requests: Sequence[Sequence[Any]]
    ) -> list[list[Answer]]:
        items = [item for own in requests for item in own]
        answers = iter(predictor.answers(items, options))
        self.note_size(len(items))
        return [list(itertools.islice(answers, len(own))) for own in requests]

    def _save_files(self, items: Sequence[Any], folder: Path) -> tuple[list[Path], list[float]]:
        """What was sent is saved under names of ours, so it goes through the readers of files and their checks.

        Sizes are checked first, since a small file can unpack to a great deal.
        """
        is_image = self.predictor.record.medium == "image"
        paths, sizes = [folder / f"input {number}" for number in range(1, len(items) + 1)], list[float]()
        for path, item in zip(paths, items, strict=True):
            _save(item, path)
            try:
                sizes.append(_measure(path, is_image))
            except InputError as error:
                raise InputError(str(error).replace(f"{folder}/", "")) from None
            if is_image:
                check_size(sizes[-1], MOST_PIXELS, "pixels in one image")
            else:
                check_size(sum(sizes), self.limits.audio_seconds, "seconds of audio")
        return paths, sizes


def read_texts(items: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """Each as a text, a pair or a chat, and their characters."""
    texts, sizes = [], []
    for item in items:
        check_wanted()
        sizes.append(count_characters(item))
        check_size(sizes[-1], MOST_CHARACTERS, "characters in one text")
        texts.append(item if is_chat(item) else as_text(item))
    return texts, sizes


def _save(item: Any, path: Path) -> None:
    """A text in a request is never taken for a path or a URL."""
    check_wanted()
    if isinstance(item, bytes):
        path.write_bytes(item)
        return
    try:
        first = item.index(";base64,") + len(";base64,") if item.startswith("data:") else 0
        with path.open("wb") as file:
            for start in range(first, len(item), _BASE64_CHUNK):
                file.write(base64.b64decode(item[start : start + _BASE64_CHUNK], validate=True))
    except (AttributeError, ValueError, binascii.Error):
        raise InputError("An input must be a file's content in base64. The server opens no path and no URL.") from None


def _measure(path: Path, is_image: bool) -> float:
    if is_image:
        from modelport.runtime.media.images import count_pixels

        return count_pixels(path)
    from modelport.runtime.media.audio import count_seconds

    return count_seconds(path)


def _open_tokenizers(predictor: TaskPredictor) -> None:
    """Opening one holds the interpreter's lock for a good part of a second, so no request may be the first."""
    context, record = predictor.context, predictor.record
    with contextlib.suppress(InputError):
        if record.name == "generate":
            _ = context.generator.is_invariant, record.chats and context.chat_encoder, context.vocabulary
        elif record.name in ("entities", "answer"):
            predictor.answers([("a", "b") if record.name == "answer" else "a"], {})
        elif record.name == "transcribe" or record.text:
            _ = context.texts.whole_tokenizer
        if record.name == "classify" and record.text:
            predictor.answers(["a"], {"candidate_labels": ["b"]})
