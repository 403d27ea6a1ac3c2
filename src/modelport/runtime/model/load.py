"""Load a bundle for inference, with no more than the runtime that it names."""

from __future__ import annotations

import contextlib
import copy
import copyreg
import functools
import multiprocessing
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from modelport.runtime.bundle.golden import read_stored, replay
from modelport.runtime.bundle.manifest import MANIFEST_NAME, ArtifactRecord, Manifest
from modelport.runtime.bundle.open import Bundle, open_bundle
from modelport.runtime.bundle.snapshot import lasting_assets, snapshot_of
from modelport.runtime.bundle.versions import has_same_runtime
from modelport.runtime.core.digest import digest
from modelport.runtime.core.errors import InputError, ModelportError, VerificationError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import COMPILED, KERNELS, lacks_kernels
from modelport.runtime.generation.generator import TokenGenerator
from modelport.runtime.generation.options import OPTION_NAMES
from modelport.runtime.generation.rules import (
    ENCODER,
    IDS,
    IMAGE_EMBEDS,
    IMAGE_INPUTS,
    MASK,
    TOKENS,
    is_encoder_decoder,
    is_vision_language_model,
)
from modelport.runtime.model.choice import artifact_for
from modelport.runtime.model.entries import LoadedEntry, open_entries
from modelport.runtime.model.generating import open_generator, open_stop_test
from modelport.runtime.model.on_device import as_tensor, gpu_of, on_host
from modelport.runtime.model.routing import wider_artifact
from modelport.runtime.model.runners import Runners
from modelport.runtime.model.stream import Stream, name_arguments
from modelport.runtime.system.cpu import default_threads, this_cpu
from modelport.runtime.tasks.record import IMAGE_TOWER, TEXT_TOWER, TaskRecord, TowerSettings

if TYPE_CHECKING:
    from modelport.runtime.tasks.predictor import TaskPredictor

Call: TypeAlias = Callable[[Tensors], Tensors]

_LOAD_ATTEMPTS = 20


class LoadedModel:
    """Calling it calls its only entry, `forward` or `serving_default`. `artifact` names the artifact in use.

    `task` names what `predict` does, or is None for a model that takes only tensors. Set
    `prompt_cache_mb`, before the first answer, to change how much a language model keeps of recent prompts.
    """

    def __init__(self, runners: Runners) -> None:
        bundle, manifest = runners.bundle, runners.bundle.manifest
        self.artifact = runners.record.name
        self.task = manifest.task and manifest.task.name
        self._entries = open_entries(runners)
        self.entries = tuple(self._entries)
        self.constants: dict[str, Any] = copy.deepcopy(manifest.constants)
        self.prompt_cache_mb: float | None = None
        self._bundle = bundle  # A snapshot, whose files last as long as it does.
        self._runners = runners
        self._initial: dict[str, Tensors] = {}
        self._main = self._entries.get(default_entry(self.entries))

    @functools.cached_property
    def assets(self) -> dict[str, Path]:
        """Copies of the bundle's assets as they were at `load`, by name. They last until this process ends."""
        return lasting_assets(self._bundle)

    def entry(self, name: str) -> LoadedEntry:
        if name not in self._entries:
            raise InputError(f'The bundle has no entry "{name}". It has {", ".join(self.entries)}.')
        return self._entries[name]

    def __call__(self, /, *args: Any, **inputs: Any) -> dict[str, Array]:
        if (task := self._bundle.manifest.task) and task.towers and not args:
            return self._compare(task.towers, task.feeds, inputs)
        if is_vision_language_model(self._entries, self.constants) and IMAGE_EMBEDS not in inputs:
            args, inputs = (), self._generator.spliced(name_arguments([IDS], args, inputs))
        return self._main_entry()(*args, **inputs)

    def on_device(self, /, *args: Any, **inputs: Any) -> dict[str, Any]:
        """Torch tensors in, and torch tensors out on the same device. A call with any on a GPU does this by itself."""
        return self._main_entry().on_device(*args, **inputs)

    def _main_entry(self) -> LoadedEntry:
        if self._main is None:
            raise InputError(f'The bundle has several entries. Call one, as in model.entry("{self.entries[0]}")(...).')
        return self._main

    def _compare(self, towers: TowerSettings, feeds: str, inputs: dict[str, Any]) -> Tensors:
        from modelport.runtime.tasks.towers import similarities

        if device := gpu_of(inputs):
            found = self._compare(towers, feeds, on_host(inputs))
            return {name: as_tensor(array, device) for name, array in found.items()}
        (images,) = self._entries[IMAGE_TOWER](**{feeds: inputs.pop(feeds, None)}).values()
        (texts,) = self._entries[TEXT_TOWER](**inputs).values()
        return similarities(texts, images, towers)

    def predict(self, inputs: Any = None, /, **options: Any) -> Any:
        """The answer for a text, a pair, an image or a clip, or a list of answers for a list of them.

        An image or a clip is a path or an array. The answers, and the options, are those of transformers' pipelines.
        """
        if inputs is None and options.keys() >= {"question", "context"}:
            inputs = options.pop("question"), options.pop("context")
        predictor = self._predictor
        if self.task == "generate" and options.pop("stream", False):
            return filter(None, predictor.reply(inputs, options))
        answers = predictor.answers(list(inputs) if predictor.is_several(inputs) else [inputs], options)
        if note := predictor.describe_notes(answers):
            warnings.warn(note, stacklevel=2)
        return predictor.as_pipeline_gives([each.value for each in answers], inputs, options)

    @functools.cached_property
    def _predictor(self) -> TaskPredictor:
        return open_predictor(self)

    def stream(self, name: str | None = None) -> Stream:
        """A new stream of this entry, or of the only one that has state."""
        records = self._bundle.manifest.entries
        streaming = [each for each, record in records.items() if record.state and record.initial_state]
        if not streaming:
            raise InputError("The bundle has no streaming entry. Build it with its state pairs: --state OUTPUT=INPUT.")
        if name is None and len(streaming) == 1:
            name = streaming[0]
        if name not in streaming:
            raise InputError(f'Name an entry that has state, as in model.stream("{streaming[0]}").')
        record = records[name]
        if name not in self._initial:
            self._initial[name] = read_stored(self._bundle, str(record.initial_state)).inputs
        entry, is_kept = self._entries[name], bool(record.form and record.form.kept_state)
        return Stream(entry, entry.signature, record.state, self._initial[name], is_kept)

    def generate(self, input_ids: Any = None, /, *, stream: bool = False, **given: Any) -> Any:
        """`[rows, length]` token ids, with the prompt. It takes a prompt or an encoder's inputs, and options.

        With `stream`, it gives the new `[rows, count]` ids of each step as they are generated.
        """
        generator = self._generator
        if input_ids is not None:
            given[IDS if generator.continues_prompt else self._entries[ENCODER].signature.input_names[0]] = input_ids
        if generator.continues_prompt:
            of_images = IMAGE_INPUTS if generator.config.images else ()
            known = {IDS, MASK, *of_images, *self._bundle.manifest.ignored_inputs}
        else:
            known = given.keys() - OPTION_NAMES
        options = generator.options({name: value for name, value in given.items() if name not in known})
        is_finished = open_stop_test(self._bundle, options.stops) if options.stops else None
        taken = {name: given[name] for name in given if name in known}
        generation = generator.begin(taken, options, False, is_finished)
        return generation.new_tokens() if stream else generation.finish()

    def chat(self, messages: Any, /, *, stream: bool = False, **options: Any) -> Any:
        """The assistant's answer to these messages: a text, or with `stream` its pieces as they are generated."""
        from modelport.runtime.tasks.chat import plain_chat

        if not self._predictor.continues_prompt:
            raise InputError("The bundle was not built from a language model, so it cannot chat. Use predict.")
        plain_chat(messages)  # Refuses a text, which `reply` would continue.
        pieces = filter(None, self._predictor.reply(messages, options))
        return pieces if stream else "".join(pieces)

    @functools.cached_property
    def _generator(self) -> TokenGenerator:
        return open_generator(self._runners, self._entries, self.constants, self.prompt_cache_mb)

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedModel, (self._runners,), {"constants": self.constants, "prompt_cache_mb": self.prompt_cache_mb}

    def __repr__(self) -> str:
        return f"<modelport {self.artifact}: {', '.join(self.entries)}>"


def open_predictor(model: LoadedModel, around: Callable[[Call], Call] = lambda call: call) -> TaskPredictor:
    """`around` wraps the calls of the model."""
    from modelport.runtime.tasks.predictor import TaskPredictor

    bundle = model._bundle
    record = bundle.manifest.task
    if record is None:
        raise InputError(
            "The bundle has no task, so it takes only tensors. Build it with --task, or get_task() in a model file."
        )
    if record.towers:
        return _open_towers(model, record, record.towers.text, around)
    entry = model.entry(ENCODER if is_encoder_decoder(model.entries, model.constants) else default_entry(model.entries))
    generator = model._generator if record.outputs == (TOKENS,) else None
    # The vectors of a query's expansion count, though its mask hides those tokens.
    reads_padding = record.embedding and record.embedding.multi_vector
    call = (lambda inputs: entry(**inputs)) if reads_padding else entry.without_padding
    return TaskPredictor(record, bundle.folder / "assets", entry.signature, around(call), None, generator)


def _open_towers(
    model: LoadedModel, images: TaskRecord, texts: TaskRecord, around: Callable[[Call], Call]
) -> TaskPredictor:
    from modelport.runtime.tasks.predictor import TaskPredictor
    from modelport.runtime.tasks.towers import TowerPredictor

    assets, image, text = model._bundle.folder / "assets", model.entry(IMAGE_TOWER), model.entry(TEXT_TOWER)
    predictor = TowerPredictor(images, assets, image.signature, around(image.without_padding))
    # A tower may take its vector from a padded position.
    predictor.text_tower = TaskPredictor(texts, assets, text.signature, around(lambda inputs: text(**inputs)))
    return predictor


def default_entry(entries: Sequence[str]) -> str:
    return entries[0] if len(entries) == 1 or entries[0] == "serving_default" else "forward"


def default_thread_count(bundle: Bundle, record: ArtifactRecord) -> int:
    """What the artifact was tuned with, if this machine has that many cores."""
    return min(int(record.options.get("threads", bundle.manifest.threads)), default_threads())


def open_checked(bundle: Bundle, record: ArtifactRecord, threads: int | None, with_golden: bool) -> LoadedModel:
    """Open the artifact from a snapshot of its files.

    Raises VerificationError if a file is damaged or, `with_golden`, if the artifact is wrong on this machine.
    """
    if this_cpu() in record.rejected_on:
        raise VerificationError(f"modelport tune found {record.name} wrong on this kind of machine, {this_cpu()}.")
    snapshot = snapshot_of(bundle, record, with_golden)
    runners = Runners(snapshot, record, threads or default_thread_count(bundle, record))
    runners.open()
    if with_golden and (problem := replay(snapshot, record, lambda entry: runners[entry])):
        raise VerificationError(f"{record.name} is wrong on this machine, {this_cpu()}: {problem}.")
    if wider := wider_artifact(bundle.manifest, record):
        snapshot.pin(wider)
        needs_replay = not _is_verified_here(bundle.manifest, wider)
        runners.fall_back_on(wider, lambda: open_checked(snapshot, wider, threads, needs_replay)._runners)
    return LoadedModel(runners)


def _is_verified_here(manifest: Manifest, record: ArtifactRecord) -> bool:
    """The manifest says nothing of this machine's GPU, nor of the package in its cache."""
    is_unknown = record.options.get("device") == "cuda" or record.options.get(COMPILED)
    return this_cpu() in record.verified_on and has_same_runtime(manifest, record) and not is_unknown


def load(
    path: str | os.PathLike[str], artifact: str | None = None, threads: int | None = None, device: str | None = None
) -> LoadedModel:
    """Open a bundle's default artifact, or the one with this name or format, or its best for "cpu" or "cuda".

    The model is a snapshot: it runs from private copies of the files, which are compared with their checksums. On a
    GPU, or with a CPU type or a version of the runtime that it was not verified with, its golden vectors are replayed;
    if the default artifact fails them, or lacks its GPU or modelport's kernels, the exact one is loaded instead, with
    a warning.
    """
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}. Give 1 or more.")
    for _ in range(_LOAD_ATTEMPTS - 1):
        before = _identity(path)
        try:
            return load_opened(open_bundle(path), artifact, threads, device)
        except ModelportError:
            if _identity(path) == before:  # Otherwise it was replaced meanwhile, and the new one may be whole.
                raise
    return load_opened(open_bundle(path), artifact, threads, device)


def _identity(path: str | os.PathLike[str]) -> list[tuple[int, int]]:
    """It changes when a bundle is replaced, even by one with the same contents."""
    found = []
    for each in (Path(path), Path(path, MANIFEST_NAME)):
        with contextlib.suppress(OSError):
            status = each.expanduser().stat()
            found.append((status.st_ino, status.st_ctime_ns))
    return found


def load_opened(bundle: Bundle, artifact: str | None, threads: int | None, device: str | None = None) -> LoadedModel:
    artifact = artifact_for(bundle, artifact, device)
    record, fallback = bundle.artifact(artifact), bundle.manifest.fallback
    if artifact is None and fallback and record.options.get(KERNELS) and (reason := lacks_kernels(record.runtime)):
        warnings.warn(f"{record.name} would be slow: {reason}. Falling back to {fallback}.", stacklevel=3)
        record, fallback = bundle.artifact(fallback), None
    if record.status != "verified":
        warnings.warn(f"{record.name} is {record.status}, not verified against its source.", stacklevel=3)
    on_gpu = record.options.get("device") == "cuda"
    if _is_verified_here(bundle.manifest, record):
        return open_checked(bundle, record, threads, with_golden=False)
    snapshot = snapshot_of(bundle, record, with_golden=True)  # A damaged file is no reason to fall back.
    try:
        return open_checked(snapshot, record, threads, with_golden=True)
    except ModelportError as error:
        if artifact is not None or fallback is None or not (on_gpu or isinstance(error, VerificationError)):
            raise
        warnings.warn(f"{error} Falling back to {fallback}.", stacklevel=3)
        return open_checked(bundle, bundle.artifact(fallback), threads, with_golden=True)


def _pickled(runners: Runners) -> tuple[Any, ...]:
    return _unpickled, (runners.bundle.path, runners.bundle.manifest, runners.record.name, runners.threads)


def _unpickled(path: Path, manifest: Manifest, artifact: str, threads: int) -> Runners:
    try:
        bundle = open_bundle(path)
        if digest(bundle.manifest) != digest(manifest):
            raise VerificationError(
                f"{path} is no longer the bundle that this model was pickled from. "
                "Put that bundle back, or use the new one with modelport.load."
            )
        return load_opened(bundle, artifact, threads)._runners
    except ModelportError as error:
        if multiprocessing.parent_process() is None:
            raise
        # A Pool waits for ever for a task that its worker failed to unpickle, so there the call raises instead.
        absent = Bundle(path, manifest, path)
        runners = Runners(absent, absent.artifact(artifact), threads)
        runners.refusal = error
        return runners


copyreg.pickle(Runners, _pickled)
