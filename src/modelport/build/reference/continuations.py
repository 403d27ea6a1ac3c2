"""Texts with the source's own continuations and scores, on which a model that generates is tuned and judged.

Each is a Case. Its inputs are what `generate` takes. Its outputs are all the tokens, with the prompt, and the
scores from which the last of those tokens followed. The first window of a long recording also has all its features.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import Continuation, Continuations, Reference
from modelport.build.reference.store import hash_cases
from modelport.build.sources.source import ReferenceGenerator
from modelport.runtime.core.errors import first_line
from modelport.runtime.core.progress import tell
from modelport.runtime.core.tensors import Array, Case, Tensors, read_case, write_case
from modelport.runtime.generation.generator import read_rules
from modelport.runtime.generation.rules import IDS, LOGITS, MASK, POSITIONS, SPLICED_INPUTS, TOKENS, is_language_model
from modelport.runtime.generation.steppers import forward_inputs

RECORDING = "recording"

_CHECKED_TOKENS, _JUDGED_TOKENS = 12, 32  # Generated after a prompt.
_PROMPT, _TIMED_PROMPT, _LONG = 40, 64, 540
_RECORDING_WINDOWS = 1.5
_FREE_RUNS, _CHECKED_RUNS, _JUDGED_RUNS = 4, 2, 16
_SEARCHED = 96
_TEXT = 512  # The most tokens of one sample that are used.
_WORK = 4e12  # Bytes of weights times tokens, for all the text together.
_FEWEST_TOKENS, _MOST_TOKENS, _MOST_SCORES = 2048, 5120, 100_000_000
_ROWS = 32  # That the model generates at once.
_ROLES = ("hold-out", "calibration", "search", "calibration", "hold-out", "calibration", "search", "calibration")


class ContinuationWriter:
    """It writes into `folder`. Samples that are not `real` give only the prompts of the exact gate."""

    def __init__(self, generator: ReferenceGenerator, reference: Reference, real: bool, folder: Path) -> None:
        self._generator, self._reference, self._real, self._folder = generator, reference, real, folder
        self._entry, self._count = reference.entries[0], 0
        self._rules, self._config = read_rules(reference.constants)
        self._is_prompted = is_language_model([self._entry.name], reference.constants)
        self._context = self._config.context or 1 << 30

    def for_exact_gate(self) -> Continuations:
        """The exact gate's continuations. Their `problem` is why a language model cannot generate."""
        if not self._is_prompted:
            runs = [run for _, run in self._reference.runs[:_CHECKED_RUNS]]
            found = self._from_runs(runs, 2 * _CHECKED_TOKENS)
            return dataclasses.replace(found, passages=(*found.passages, *self._past_decoder_switches(runs[0])))
        signature = self._entry.signature
        known = {IDS, MASK, POSITIONS, *SPLICED_INPUTS}
        if not {IDS} <= set(signature.input_names) <= known or LOGITS not in signature.output_names:
            return Continuations(problem=f"its samples have other inputs than {IDS}, {MASK} and {POSITIONS}")
        try:
            return self._prompted_checks()
        except Exception as error:
            return Continuations(problem=f"its own generate() fails ({first_line(error, 150)})")

    def _prompted_checks(self) -> Continuations:
        new = min(_CHECKED_TOKENS, self._context // 2)
        room = self._context - new
        ids = np.concatenate(list(itertools.islice(self._sample_texts(), 64)))
        short = np.resize(ids, min(_PROMPT, room))
        past = [max(_LONG, length + _PROMPT) for length in self._generator.switch_lengths if length < self._context]
        # With these prompts, the switch comes among the new tokens.
        across = [max(1, length - new // 2) for length in self._config.rope_switches]
        prompts = {
            "a prompt of one token": [ids[:1]],
            "a batch that is padded on the left": [short[: len(short) // 2 + 1], short[-2:], short[len(short) // 4 :]],
        }
        for length in sorted({min(length, room) for length in (_LONG, *past, *across)}):
            prompts[f"a prompt of {length} tokens"] = [np.resize(ids, length)]
        checks = tuple(self._continued(label, self._padded(rows), new) for label, rows in prompts.items())
        typical = self._padded([np.resize(ids, min(_TIMED_PROMPT, self._context // 2))])
        return Continuations(checks, self._save(Case(typical)))

    def _from_runs(self, runs: Sequence[Probe], count: int) -> Continuations:
        count = min(count, self._context - len(self._rules.prompt))
        continuations = [self._continued(run.label, read_case(run.path).inputs, count) for run in runs]
        speech = self._config.speech
        typical = continuations[len(continuations) // 2].path
        if speech and speech.untimed + 1 < (self._config.vocabulary or 0):
            for run in runs:
                label = f"{run.label}, with timestamps"
                continuations.append(self._continued(label, read_case(run.path).inputs, count, with_times=True))
            continuations += self._long_recording([read_case(run.path).inputs for run in runs])
        return Continuations(tuple(continuations), typical)

    def _long_recording(self, clips: Sequence[Tensors]) -> Iterator[Continuation]:
        """The clips one after another, without their padding, as the source transcribes them: a window at a time."""
        name = features_name(clips[0])
        width = clips[0][name].shape[-1]
        frames = np.concatenate([_without_padding(row) for clip in clips for row in clip[name]], -1)
        recording = frames[:, np.arange(int(_RECORDING_WINDOWS * width)) % frames.shape[-1]]
        for number, (seek, tokens) in enumerate(self._generator.transcribe(recording[None])):
            inputs = window_inputs(recording, seek, clips[0])
            outputs = {TOKENS: tokens, LOGITS: self._generator.scores(inputs, tokens[:, :-1], tokens.shape[1] - 1)}
            path = self._save(Case(inputs, outputs | ({} if number else {RECORDING: recording})))
            yield Continuation(path, f"window {number + 1} of a long recording", tokens.shape[1], True, seek)

    def _past_decoder_switches(self, run: Probe) -> Iterator[Continuation]:
        """An answer seldom gets that long, so the decoder is given one answer over and over."""
        lengths = [length for length in self._generator.switch_lengths if length < self._context]
        if not lengths:
            return
        inputs = {name: array[:1] for name, array in read_case(run.path).inputs.items()}
        answer = self._generator.generate(inputs, min(_CHECKED_TOKENS, self._context // 2))
        tokens = np.resize(answer, (1, min(max(lengths) + _CHECKED_TOKENS, self._context)))
        with contextlib.suppress(IndexError):  # The length was the encoder's, and the decoder has no such positions.
            yield self._scored(f"an answer of {tokens.shape[1]} tokens", inputs, tokens, 2 * _CHECKED_TOKENS, 0)

    def for_lossy_gate(self) -> Continuations:
        if not self._is_prompted:
            return self._from_runs(self._reference.chain[:_JUDGED_RUNS], 2 * _JUDGED_TOKENS)
        wanted = int(np.clip(_WORK / max(self._entry.size_bytes, 1), _FEWEST_TOKENS, _MOST_TOKENS))
        given = self._distinct_samples(wanted) if self._real else []
        missing = wanted - sum(map(len, given))
        own = self._own_texts(missing) if missing > wanted / 4 else []
        roles: dict[str, list[tuple[str, Array]]] = {role: [] for role in _ROLES}
        for origin, texts in (("sample", given), ("own text", own)):
            for number, text in enumerate(texts):
                roles[_ROLES[number % len(_ROLES)]].append((f"{origin} {number + 1}", text))
        # Each layer is tried on the first of these, so they are short.
        roles["search"] = [(label, text[:_SEARCHED]) for label, text in roles["search"]]
        tuning = {
            role: tuple(self._save(Case(forward_inputs(text[None], self._entry.signature))) for _, text in roles[role])
            for role in ("calibration", "search")
        }
        digest = hash_cases(read_case(path) for paths in tuning.values() for path in paths)
        own_share = sum(map(len, own)) / sum(map(len, (*own, *given)))
        held = tuple(self._held_out(roles["hold-out"]))
        return Continuations(held, None, tuning["calibration"], tuning["search"], digest, own_share)

    def _held_out(self, texts: Sequence[tuple[str, Array]]) -> Iterator[Continuation]:
        scores, new = 0, min(_JUDGED_TOKENS, self._context // 2)
        for number, (label, text) in enumerate(texts):
            tell(f"held-out text {number + 1} of {len(texts)}")
            if number < _FREE_RUNS:
                prompt = text[: self._context - new]
                yield self._continued(label, self._padded([prompt]), new, kept=len(prompt) + new)
            else:
                yield self._scored(label, self._padded([text]), text[None], len(text), 0)
            if (scores := scores + len(text) * (self._config.vocabulary or 0)) > _MOST_SCORES:
                return

    def _sample_texts(self) -> Iterator[Array]:
        for inputs in (read_case(kept.path).inputs for kept in self._entry.samples):
            for ids, mask in zip(inputs[IDS], inputs.get(MASK, np.ones_like(inputs[IDS])), strict=True):
                yield ids[mask > 0][: min(_TEXT, self._context)].astype(np.int64)

    def _distinct_samples(self, wanted: int) -> list[Array]:
        texts, count = dict[bytes, Array](), 0
        for text in self._sample_texts():
            if len(text) > 1 and count < wanted and text.tobytes() not in texts:
                texts[text.tobytes()], count = text, count + len(text)
        return list(texts.values())

    def _own_texts(self, wanted: int) -> list[Array]:
        """Each has an opening of its own, so that no held-out text begins like one that was tuned on."""
        random = np.random.default_rng(0)
        openings = [np.array(each) for each in self._generator.openings()]
        openings = openings or list(random.integers(self._config.vocabulary or 2, size=(_ROWS, 2)))
        rows = [openings[number][: self._context // 2] for number in random.permutation(len(openings))[:_ROWS]]
        inputs = self._padded(rows)
        new = min(max(wanted // len(rows), 16), self._context - inputs[IDS].shape[1])
        generated = iter(range(1, new + 1))

        def note() -> None:
            tell(f"the model generates its own text: token {next(generated, new)} of {new}")

        tokens = self._generator.generate(inputs, new, is_full=True, seed=0, on_token=note)
        return [row[padding:] for row, padding in zip(tokens, inputs[MASK].argmax(1), strict=True)]

    def _padded(self, rows: Sequence[Array]) -> Tensors:
        return left_padded(rows, self._rules.pad)

    def _continued(
        self, label: str, inputs: Tensors, count: int, kept: int = 0, with_times: bool = False
    ) -> Continuation:
        """A language model is not let stop early, or an answer that has ended would show nothing."""
        if self._is_prompted and self._config.rope_switches:
            # Across such a switch, one call without a KV cache does not give the scores that generate() had.
            tokens, scores = self._generator.generate_with_scores(inputs, count)
            return Continuation(self._save(Case(inputs, {TOKENS: tokens, LOGITS: scores})), label, count)
        tokens = self._generator.generate(inputs, count, is_full=self._is_prompted, with_times=with_times)
        given = inputs[IDS].shape[1] if self._is_prompted else 1
        continuation = self._scored(label, inputs, tokens, max(kept, tokens.shape[1] - given), count)
        return dataclasses.replace(continuation, with_times=with_times)

    def _scored(self, label: str, inputs: Tensors, tokens: Array, kept: int, count: int) -> Continuation:
        scores = self._generator.scores(inputs, tokens[:, :-1], min(kept, tokens.shape[1] - 1))
        return Continuation(self._save(Case(inputs, {TOKENS: tokens, LOGITS: scores})), label, count)

    def _save(self, case: Case) -> Path:
        self._count += 1
        write_case(path := self._folder / f"passage-{self._count}.npz", case)
        return path


def features_name(inputs: Tensors) -> str:
    return next(name for name in inputs if name != MASK)


def window_inputs(recording: Array, seek: int, like: Tensors) -> Tensors:
    """The encoder's inputs for the window from this frame on, with the names, types and width of those `like` it."""
    name = features_name(like)
    width = like[name].shape[-1]
    window = recording[None, :, seek : seek + width]
    known = {name: np.pad(window, [(0, 0), (0, 0), (0, width - window.shape[-1])])}
    known[MASK] = np.arange(width)[None] < window.shape[-1]
    return {name: known[name].astype(array.dtype) for name, array in like.items()}


def _without_padding(features: Array) -> Array:
    """The features without their padding: the frames at the end that are all alike."""
    (differing,) = np.nonzero((features != features[:, -1:]).any(0))
    return features[:, : differing[-1] + 2] if differing.size else features


def left_padded(texts: Sequence[Sequence[int] | Array], pad: int) -> Tensors:
    """A batch padded on the left, as a language model takes its prompts."""
    lengths = np.array([len(text) for text in texts])
    mask = (np.arange(lengths.max(), 0, -1) <= lengths[:, None]).astype(np.int64)
    ids = np.full(mask.shape, pad, np.int64)
    ids[mask > 0] = np.concatenate(texts)
    return {IDS: ids, MASK: mask}
