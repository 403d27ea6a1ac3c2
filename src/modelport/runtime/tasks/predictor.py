"""Raw inputs to answers, by a task's record. The source and a loaded bundle both predict through this."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.generation.generator import TokenGenerator
from modelport.runtime.tasks.chat import is_chat
from modelport.runtime.tasks.kinds import (
    answer,
    classify,
    detect,
    embed,
    entities,
    generate,
    rerank,
    segment,
    transcribe,
)
from modelport.runtime.tasks.kinds.context import Answer, TaskContext
from modelport.runtime.tasks.readers import Reader, open_reader
from modelport.runtime.tasks.record import TaskRecord
from modelport.runtime.tasks.replies import Reply
from modelport.runtime.tasks.rows import Batches
from modelport.runtime.tasks.texts import in_parts

_KINDS: dict[str, Callable[..., list[Answer]]] = {
    "embed": embed.embed,
    "rerank": rerank.rerank,
    "classify": classify.classify,
    "entities": entities.entities,
    "answer": answer.answer,
    "detect": detect.detect,
    "segment": segment.segment,
    "transcribe": transcribe.transcribe,
    "generate": generate.generate,
}
_AT_A_TIME = {"text": 8192, "image": 32, "audio": 8}  # So many inputs are read, and sorted by length, together.
CHARACTERS_AT_A_TIME = 1_000_000  # Of those.
_TILED_AT_A_TIME = 8  # Of prompts that may have images, whose tiles take tens of megabytes.


class TaskPredictor:
    """`call` takes a batch as `signature` describes it."""

    def __init__(
        self,
        record: TaskRecord,
        assets: Path,
        signature: Signature,
        call: Callable[[Tensors], Tensors],
        reader: Reader | None = None,
        generator: TokenGenerator | None = None,
    ) -> None:
        if record.name not in _KINDS:
            raise InputError(f'The task "{record.name}" is unknown here. Upgrade modelport.')
        self.record, self._kind = record, _KINDS[record.name]
        reader = reader or open_reader(record, assets, signature)
        self.context = TaskContext(record, reader, Batches(record, signature, call), assets, generator)
        parameters = list(inspect.signature(self._kind).parameters.values())[2:]
        self._options = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
        self._checks_own_options = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.continues_prompt = generator is not None and generator.continues_prompt

    @property
    def tells_times(self) -> bool:
        return transcribe.tells_times(self.context)

    def reply(self, item: Any, options: Mapping[str, Any]) -> Reply:
        if self.record.name != "generate":
            raise InputError(f'Only the task "generate" gives text piece by piece, and this is "{self.record.name}".')
        (item,), options = generate.as_chats(self.record, [item], options)
        return generate.reply_to(self.context, generate.read_prompt(self.context, item, options, is_reply=True))

    def answers(self, items: Sequence[Any], options: Mapping[str, Any]) -> list[Answer]:
        if not self._checks_own_options and (unknown := options.keys() - self._options):
            taken = ", ".join(self._options) or "none"
            raise InputError(f'The task "{self.record.name}" has no option "{min(unknown)}". It takes {taken}.')
        if taken_names := options.keys() & {"context", "items"}:
            raise InputError(f'The task "{self.record.name}" has no option "{min(taken_names)}". Leave it out.')
        answers = []
        most = _TILED_AT_A_TIME if self.record.tiling else _AT_A_TIME[self.record.medium]
        for part in in_parts(items, most, CHARACTERS_AT_A_TIME):
            check_wanted()
            answers += self._kind(self.context, part, **options)
        return answers

    def as_pipeline_gives(self, values: list[Any], inputs: Any, options: Mapping[str, Any]) -> Any:
        """One answer for one input. Transformers wraps a few kinds in a list even then."""
        name = self.record.name
        if self.is_several(inputs):
            is_ragged = self.record.embedding and self.record.embedding.multi_vector
            return np.array(values, np.float32) if name in ("embed", "rerank") and not is_ragged else values
        is_plain_text = name == "classify" and isinstance(inputs, str) and self.record.medium == "text"
        is_text = name == "generate" and isinstance(values[0], dict)
        is_wrapped = is_text or (is_plain_text and not options.keys() & {"top_k", "candidate_labels"})
        return values if is_wrapped else values[0]

    @staticmethod
    def is_several(inputs: Any) -> bool:
        """A tuple of two is a pair, a list of messages is one chat, and an array of numbers is one image or clip."""
        if is_chat(inputs):
            return False
        if isinstance(inputs, np.ndarray):
            return inputs.dtype.kind in "UO" or inputs.ndim == 4
        if isinstance(inputs, tuple):
            return len(inputs) != 2 or not all(isinstance(part, str) for part in inputs)
        is_one = isinstance(inputs, str | bytes | dict | os.PathLike) or getattr(inputs, "ndim", 1) != 1
        return isinstance(inputs, Iterable) and not is_one and not hasattr(inputs, "numpy")

    @staticmethod
    def describe_notes(answers: Sequence[Answer]) -> str | None:
        noted = [(number, each.note) for number, each in enumerate(answers, 1) if each.note]
        if not noted:
            return None
        others = f" (with {len(noted) - 1} more)" if noted[1:] else ""
        return f"{f'Input {noted[0][0]}' if len(answers) > 1 else 'The input'} {noted[0][1]}{others}."
