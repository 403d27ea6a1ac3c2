"""`modelport run` with inputs of its own: print each one's answer."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from modelport.build.samples.kinds import kind_of
from modelport.cli.inputs import check_texts, with_stdin
from modelport.cli.output import json_text
from modelport.runtime.cli.output import say, warn
from modelport.runtime.core.errors import InputError
from modelport.runtime.model.load import LoadedModel, open_predictor
from modelport.runtime.tasks.image_chat import user_turn
from modelport.runtime.tasks.kinds.generate import QUESTION, with_question
from modelport.runtime.tasks.plain import json_bytes
from modelport.runtime.tasks.predictor import TaskPredictor

_AT_A_TIME = 256
_FIRST_OF_PAIR = {"rerank": "a query and then passages", "answer": "a question and then contexts"}


def print_answers(
    model: LoadedModel, given: Sequence[str], options: dict[str, Any], as_json: bool, chat: bool, images: Sequence[Path]
) -> None:
    predictor = open_predictor(model)
    options = with_question(predictor.record, options)
    if images and (QUESTION in options or not predictor.record.tiling):
        raise InputError("--image is for a vision-language model, with a question as the input. Drop it, or --prompt.")
    if predictor.record.medium == "text" and QUESTION not in options:
        if predictor.record.tiling and (file := next(filter(_is_image_file, given), None)):
            raise InputError(f'Say what to do with {file}, as in: --image {file} "What is this?"')
        check_texts(given)
    task, words = predictor.record.name, with_stdin(given)
    if chat and not predictor.continues_prompt:
        raise InputError("--chat is for a language model. Drop it.")
    if predictor.continues_prompt:
        for word in words:
            item: Any = [{"role": "user", "content": word}] if chat and QUESTION not in options else word
            _print_reply(predictor, word, user_turn(list(map(str, images)), word) if images else item, options, as_json)
        return
    if task in _FIRST_OF_PAIR and len(given) < 2 and "-" not in given:
        raise InputError(f"This model takes {_FIRST_OF_PAIR[task]}. Give at least two inputs.")
    first = next(words, "") if task in _FIRST_OF_PAIR else None
    while some := list(itertools.islice(words, _AT_A_TIME)):
        items = [word if first is None else (first, word) for word in some]
        for word, item, answer in zip(some, items, predictor.answers(items, options), strict=True):
            shown = word if len(word) <= 60 else word[:57] + "..."
            if answer.note:
                warn(f'"{shown}" {answer.note}.')
            if as_json:
                _print_json_line(item, answer.value)
            elif isinstance(answer.value, dict) and "chunks" in answer.value:
                for chunk in answer.value["chunks"]:
                    say("{}: [{:.2f} to {:.2f} s] {}".format(shown, *chunk["timestamp"], chunk["text"].strip()))
            else:
                say(f"{shown}: {_describe(answer.value)}")


def _is_image_file(word: str) -> bool:
    return kind_of(PurePath(word)) == "image" and os.path.isfile(word)  # noqa: PTH113 - Path's raises on a long text


def _print_reply(predictor: TaskPredictor, text: str, item: Any, options: dict[str, Any], as_json: bool) -> None:
    """The `item` is what the model is given for the input `text`."""
    if as_json:
        _print_json_line(text, predictor.answers([item], options)[0].value)
        return
    reply = predictor.reply(item, options)
    start = f"{text}:" if QUESTION in options else text if item is text else ""
    for piece in itertools.chain([start], reply, "\n"):
        say(piece, end="")
    if reply.is_cut and "max_new_tokens" not in options:
        warn(f"The text was cut after {reply.new_tokens} tokens. --max-new-tokens sets the limit.")


def _print_json_line(item: Any, answer: Any) -> None:
    print(f'{{"input":{json_text(item)},"answer":{json_bytes(answer).decode()}}}', flush=True)


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        first, shape = ", ".join(f"{each:.4f}" for each in value.flat[:4]), " by ".join(map(str, value.shape))
        return f"[{first}, ...] ({shape} numbers)"
    if isinstance(value, list):
        return "; ".join(map(_describe, value)) or "nothing"
    if not isinstance(value, dict):
        return f"{value:.4g}"
    if "labels" in value:
        return "; ".join(f"{label} {score:.3f}" for label, score in zip(value["labels"], value["scores"], strict=True))
    if "mask" in value:
        return f"{value['label']} {np.mean(np.asarray(value['mask']) > 0):.0%}"
    if "score" not in value:
        return str(next(iter(value.values()))).strip()
    name = f"{value['word']} ({value['entity_group']})" if "word" in value else value.get("label", value.get("answer"))
    box = " at {xmin:.0f},{ymin:.0f} to {xmax:.0f},{ymax:.0f}".format(**value["box"]) if "box" in value else ""
    return f"{name} {value['score']:.3f}{box}"
