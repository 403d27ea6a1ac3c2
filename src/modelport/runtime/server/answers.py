"""One bundle's task, answered in the scheduler."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.generation.rules import TOKENS
from modelport.runtime.media.content import hiding, save_content
from modelport.runtime.server.costs import cost_of, count_rows, largest
from modelport.runtime.server.limits import MOST_CHARACTERS, Refused, ServerLimits, check_size
from modelport.runtime.server.scheduler import Job
from modelport.runtime.server.sequences import answer_prompts
from modelport.runtime.server.ticket import TICKET
from modelport.runtime.server.uploads import checked_pixels
from modelport.runtime.tasks.chat import is_chat
from modelport.runtime.tasks.image_chat import without_images
from modelport.runtime.tasks.kinds.context import Answer
from modelport.runtime.tasks.kinds.generate import as_chats
from modelport.runtime.tasks.plain import json_bytes
from modelport.runtime.tasks.predictor import TaskPredictor
from modelport.runtime.tasks.texts import as_text, count_characters
from modelport.runtime.tasks.towers import TowerPredictor

_MOST_NEW_TOKENS = 1024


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
        items, options = as_chats(predictor.record, items, options)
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
        with contextlib.nullcontext() if predictor.record.medium == "text" else hiding(ticket.folder()):
            answers: list[Answer] = await ticket.submit(job)
        return answers

    def _run(
        self, predictor: TaskPredictor, options: dict[str, Any], requests: Sequence[Sequence[Any]]
    ) -> list[list[Answer]]:
        items = [item for own in requests for item in own]
        answers = iter(predictor.answers(items, options))
        self.note_size(len(items))
        return [list(itertools.islice(answers, len(own))) for own in requests]

    def _save_files(self, items: Sequence[Any], folder: Path) -> tuple[list[Path], list[float]]:
        """With each one's pixels or seconds."""
        from modelport.runtime.media.audio import count_seconds

        is_image = self.predictor.record.medium == "image"
        paths, sizes = [folder / f"input {number}" for number in range(1, len(items) + 1)], list[float]()
        for path, item in zip(paths, items, strict=True):
            save_content(item, path)
            with hiding(folder):
                sizes.append(checked_pixels(path) if is_image else count_seconds(path))
            if not is_image:
                check_size(sum(sizes), self.limits.audio_seconds, "seconds of audio")
        return paths, sizes


def read_texts(items: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """Each as a text, a pair or a chat, and their characters."""
    texts, sizes = [], []
    for item in items:
        check_wanted()
        sizes.append(count_characters(without_images(item)))
        check_size(sizes[-1], MOST_CHARACTERS, "characters in one text")
        texts.append(item if is_chat(item) else as_text(item))
    return texts, sizes


def _open_tokenizers(predictor: TaskPredictor) -> None:
    """Opening one holds the interpreter's lock for a good part of a second, so no request may be the first."""
    context, record = predictor.context, predictor.record
    with contextlib.suppress(InputError):
        if record.name == "generate":
            _ = context.generator.is_invariant, context.vocabulary
            _ = context.image_chat_encoder if record.tiling else record.chats and context.chat_encoder
        elif record.name in ("entities", "answer"):
            predictor.answers([("a", "b") if record.name == "answer" else "a"], {})
        elif record.name == "transcribe" or record.text:
            _ = context.texts.whole_tokenizer
        if record.name == "classify" and record.text:
            predictor.answers(["a"], {"candidate_labels": ["b"]})
