"""Answer a chunk of rows, so that a bad row gets its error and the others their answers."""

import dataclasses
import itertools
import json
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Self

import numpy as np

from modelport.batch.inference.items import BadRow, FileContent, FileWithText, Item, file_of, with_file
from modelport.build.reference.task.inputs import inputs_to_answer
from modelport.build.samples.text_files import read_text
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.model.load import LoadedModel, open_predictor
from modelport.runtime.system.workspace import workspace
from modelport.runtime.tasks.image_chat import user_turn
from modelport.runtime.tasks.kinds.context import Answer
from modelport.runtime.tasks.kinds.generate import QUESTION
from modelport.runtime.tasks.plain import json_bytes
from modelport.runtime.tasks.towers import TowerPredictor


@dataclass(frozen=True)
class Answered:
    """For each row of a chunk, an answer or an error. `notes` say what was lost of a row's input, by its place."""

    answers: list[Any]
    errors: list[str | None]
    notes: list[tuple[int, str]]

    def to_bytes(self) -> bytes:
        """A line of JSON, and then the vectors, which would take long to write as text."""
        arrays = [each for each in self.answers if isinstance(each, np.ndarray)]
        head = {"errors": self.errors, "notes": self.notes, "shapes": [each.shape for each in arrays]}
        answers = [each.tobytes() for each in arrays] or [json_bytes(self.answers)]
        return b"".join([json.dumps(head).encode(), b"\n", *answers])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        line, _, rest = data.partition(b"\n")
        head = json.loads(line)
        if not head["shapes"]:
            return cls(json.loads(rest), head["errors"], head["notes"])
        numbers, shapes = np.frombuffer(rest, np.float32), head["shapes"]
        places = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        vectors = (numbers[first:end].reshape(shape) for (first, end), shape in zip(places, shapes, strict=True))
        return cls([None if error else next(vectors) for error in head["errors"]], head["errors"], head["notes"])


class Answerer:
    """With `chat`, each text is a user's message. A model of two towers `reads_text` with one of them."""

    def __init__(self, model: LoadedModel, options: Mapping[str, Any], chat: bool, reads_text: bool) -> None:
        self._predictor, self._options, self._chat = open_predictor(model), options, chat
        self._are_options_sound = False
        if reads_text and isinstance(self._predictor, TowerPredictor):
            self._predictor = self._predictor.text_tower
        if chat and not self._predictor.continues_prompt:
            raise InputError("--chat is for a language model. Drop it.")

    def __call__(self, items: Sequence[Item]) -> Answered:
        if not any(isinstance(file_of(item), FileContent) for item in items):
            return self._answer(items)
        with workspace(Path(tempfile.gettempdir())) as work:
            saved = [_saved(item, work / str(place)) for place, item in enumerate(items)]
            found = self._answer(saved)
        for place, (item, error) in enumerate(zip(items, found.errors, strict=True)):
            if error and isinstance(file := file_of(item), FileContent):
                found.errors[place] = error.replace(str(file_of(saved[place])), file.name)
        return found

    def _answer(self, items: Sequence[Item]) -> Answered:
        ready = [self._prepared(item) for item in items]
        sound = iter(self._bisected([item for item in ready if not isinstance(item, BadRow)]))
        found = [item if isinstance(item, BadRow) else next(sound) for item in ready]
        return Answered(
            [each.value if isinstance(each, Answer) else None for each in found],
            [each.error if isinstance(each, BadRow) else None for each in found],
            [(place, each.note) for place, each in enumerate(found) if isinstance(each, Answer) and each.note],
        )

    def _prepared(self, item: Any) -> Any:
        if QUESTION in self._options:
            return item
        if isinstance(item, FileWithText):
            return user_turn(item.file, item.text)
        if isinstance(item, Path) and self._predictor.record.medium == "text":
            try:
                item = read_text(item).strip() or BadRow(f"{item} is empty.")
            except InputError as error:
                return BadRow(str(error))
        return [{"role": "user", "content": item}] if self._chat and isinstance(item, str) else item

    def _bisected(self, items: Sequence[Any]) -> Sequence[Answer | BadRow]:
        try:
            return self._predictor.answers(items, self._options)
        except Exception as error:
            message = first_line(error, 1000)
        if len(items) <= 1:
            self._check_options(message)
            return [BadRow(message)]
        middle = len(items) // 2
        return [*self._bisected(items[:middle]), *self._bisected(items[middle:])]

    def _check_options(self, message: str) -> None:
        """An error that a made-up input gets too is no fault of the row, and ends the run."""
        if self._are_options_sound:
            return
        record = self._predictor.record
        record = dataclasses.replace(record, medium="image") if QUESTION in self._options else record
        made_up = inputs_to_answer(record, [], record.sound.rate if record.sound else None)[0][0]
        try:
            self._predictor.answers([self._prepared(made_up)], self._options)
        except Exception as error:
            if first_line(error, 1000) == message:
                raise InputError(message) from None
        else:
            self._are_options_sound = True


def _saved(item: Item, stem: Path) -> Item:
    if not isinstance(file := file_of(item), FileContent):
        return item
    suffix = PurePath(file.name).suffix
    path = stem.with_suffix(suffix if suffix[1:].isalnum() and len(suffix) < 10 else "")
    path.write_bytes(file.content)
    return with_file(item, path)
