"""`modelport run INPUT... -o OUT`: subtitles for each recording, or each image with its boxes or masks drawn."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from modelport.build.system.staging import already_exists, check_file_destination, staged_file
from modelport.cli.drawing import drawn
from modelport.runtime.cli.output import say
from modelport.runtime.core.errors import InputError
from modelport.runtime.tasks.images import as_image
from modelport.runtime.tasks.predictor import TaskPredictor
from modelport.runtime.tasks.subtitles import subtitles

_NAME = "{name}"
_IMAGES = (".png", ".jpg", ".jpeg", ".webp")
_SUFFIXES = {"transcribe": (".srt", ".vtt"), "detect": _IMAGES, "segment": _IMAGES}


def write_answers(
    predictor: TaskPredictor, given: Sequence[str], options: dict[str, Any], output: Path, force: bool
) -> None:
    task, suffix = predictor.record.name, output.suffix.lower()
    if suffix not in _SUFFIXES.get(task, ()):
        own = f"End it in {' or '.join(_SUFFIXES[task])}. " if task in _SUFFIXES else ""
        raise InputError(f"This model's answers cannot be saved as {output}. {own}For a table of answers, use --input.")
    if task == "transcribe" and not predictor.tells_times:
        raise InputError("This model does not tell when its words are spoken, so it cannot write subtitles. Drop -o.")
    for word, target in zip(given, _targets(given, output, force), strict=True):
        with staged_file(target) as staged:
            if task == "transcribe":
                (answer,) = predictor.answers([word], {"timestamps": True} | options)
                staged.write_text(subtitles(answer.value["chunks"], suffix[1:]), "utf-8")
            else:
                image = as_image(word)
                drawn(image, predictor.answers([image], options)[0].value).save(staged, quality=92)
        say(f"{word}: {target}")


def _targets(given: Sequence[str], output: Path, force: bool) -> list[Path]:
    targets = [Path(str(output).replace(_NAME, PurePath(word).stem)) for word in given]
    inputs = {Path(word).resolve() for word in given}
    for target, count in Counter(targets).items():
        if count > 1:
            pattern = f"Put {_NAME} for each input's name, as in -o '{output.with_stem(_NAME)}'"
            fix = "Run them one at a time" if _NAME in str(output) else pattern
            raise InputError(f"{count} inputs would be written to {target}. {fix}.")
        check_file_destination(target)
        if target.resolve() in inputs:
            raise InputError(f"{target} is an input. Choose another output.")
        if target.exists() and not force:
            raise already_exists(target)
    return targets
