"""The gate for generation: the scores on the source's own tokens, and then greedy decoding left to itself."""

import difflib
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modelport.build.core.fidelity import OutputFidelity
from modelport.build.core.report import GenerationFidelity
from modelport.build.reference.continuations import RECORDING, features_name, window_inputs
from modelport.build.reference.reference import Continuation
from modelport.build.verify.divergence import Probabilities
from modelport.build.verify.verdict import Verdict
from modelport.runtime.core.errors import first_line
from modelport.runtime.core.gate import GROSS_SNR_DB, MIN_HOLDOUT_ROWS, RELATIVE_TOLERANCE, Gate
from modelport.runtime.core.progress import tell
from modelport.runtime.core.tensors import Array, Case, Tensors, read_case
from modelport.runtime.core.tolerance import compare_exactly, compare_form, decibels, largest_value
from modelport.runtime.generation.generator import TokenGenerator
from modelport.runtime.generation.rules import IDS, LOGITS, TOKENS
from modelport.runtime.generation.scores import DecodingState, by_the_rules
from modelport.runtime.tasks.long_form import WindowTranscript, transcribe_windows

_STEPPED = 8  # The last tokens of a text go one at a time, as they do in use.
_ONE_CONTINUATION = 8.0  # How far above the limit one continuation may lie.
_PARTED_SHARE = 0.25  # Of the free runs, those that may part from the source at a clear choice.
_FRAMES_PER_TICK = 2  # Of a transcriber's features, from one timestamp to the next.


@dataclass(frozen=True)
class _Compared:
    """`leads` are the source's, of its top token over its second. A free run had `same` of its `length` tokens."""

    label: str
    divergences: Array
    agrees: Array
    leads: Array
    signal: float
    noise: float
    same: int
    length: int
    parting: str | None


def clear_lead(limit: float) -> float:
    """Noise of deviation d in each score gives a divergence of about d² / 2. Three deviations of a difference."""
    return 3 * math.sqrt(4 * limit)


def check_generation(
    generator: TokenGenerator, checks: Sequence[Continuation], held: Sequence[Continuation], precision: str, gate: Gate
) -> Verdict:
    """`checks` are the exact gate's, and `held` the lossy gate's."""
    if precision == "fp32":
        return check_exact_generation(generator, checks, gate)
    # An encoder-decoder model's own answers are in the hold-out. Those that it was given are not.
    checks = [each for each in checks if generator.continues_prompt or not each.written]
    return check_lossy_generation(generator, checks, held, gate, gate.kl_limit(precision))


def check_exact_generation(generator: TokenGenerator, continuations: Sequence[Continuation], gate: Gate) -> Verdict:
    ties = []
    for continuation in continuations:
        case = _read(generator, continuation)
        expected = case.outputs[LOGITS]
        try:
            if difference := compare_exactly(expected, _followed(generator, case), gate):
                return Verdict(
                    "rejected", f"with its KV cache, the scores are wrong for {continuation.label} ({difference.text})"
                )
            ties.append((gate.atol or 0) + RELATIVE_TOLERANCE * largest_value(expected))
            if parting := _free_run(generator, case, continuation, ties[-1])[2]:
                return Verdict("rejected", parting)
        except Exception as error:
            return Verdict("rejected", f"it cannot generate for {continuation.label}: {first_line(error, 200)}")
    try:
        parting = _long_form_run(generator, continuations, ties)[1]
    except Exception as error:
        parting = f"it cannot transcribe a long recording: {first_line(error, 200)}"
    return Verdict("rejected", parting) if parting else Verdict("verified")


def check_lossy_generation(
    generator: TokenGenerator, checks: Sequence[Continuation], held: Sequence[Continuation], gate: Gate, limit: float
) -> Verdict:
    """The `checks` have odd shapes and little sense, so only the `held` continuations are averaged."""
    found: list[_Compared] = []
    for continuation in (*checks, *held):
        tell(f"continuation {len(found) + 1} of {len(checks) + len(held)}")
        case = _read(generator, continuation)
        try:
            got = _followed(generator, case)
            if difference := compare_form(case.outputs[LOGITS], got):
                return Verdict("rejected", f"its scores are wrong for {continuation.label} ({difference.text})")
            found.append(_compare(generator, case, continuation, got, clear_lead(limit)))
        except Exception as error:
            return Verdict("rejected", f"it cannot generate for {continuation.label}: {first_line(error, 200)}")
    try:
        long_form, parting = _long_form_run(generator, held, [clear_lead(limit)] * len(held))
    except Exception as error:
        return Verdict("rejected", f"it cannot transcribe a long recording: {first_line(error, 200)}")
    partings = [each.parting for each in found if each.length] + [parting] * (long_form is not None)
    judged = found[len(checks) :]
    divergences = np.concatenate([each.divergences for each in judged])
    agrees = np.concatenate([each.agrees for each in judged])
    leads = np.concatenate([each.leads for each in judged])
    snr_db = decibels(sum(each.signal for each in judged), sum(each.noise for each in judged))
    clear, runs = agrees[leads > clear_lead(limit)], [each for each in judged if each.length]
    agreement, clear_choices = float(agrees.mean()), float(clear.mean()) if clear.size else None
    same, length = (statistics.median_low(each) for each in zip(*((run.same, run.length) for run in runs), strict=True))
    kl = float(divergences.mean())
    info = GenerationFidelity(kl, limit, agreement, len(agrees), same, length, clear_choices, long_form)
    fidelity = (OutputFidelity(LOGITS, snr_db, agreement=agreement, decisions=("class",)),)
    if reason := _shortfall(found, info, partings, gate):
        return Verdict("rejected", reason, fidelity, generation=info)
    if info.positions < MIN_HOLDOUT_ROWS:
        lack = f"the hold-out has {info.positions} tokens, and {MIN_HOLDOUT_ROWS} are needed"
        return Verdict("unjudged", f"checked for gross faults only: {lack}", fidelity, generation=info)
    return Verdict("verified", None, fidelity, generation=info)


def _read(generator: TokenGenerator, continuation: Continuation) -> Case:
    case = read_case(continuation.path)
    return Case(generator.with_images(case.inputs), case.outputs)


def _shortfall(
    found: Sequence[_Compared], info: GenerationFidelity, partings: Sequence[str | None], gate: Gate
) -> str | None:
    """`partings` has an item for each free run."""
    if not info.kl <= info.max_kl:
        return f"its KL divergence is {info.kl:.2g}, and the limit is {info.max_kl:g}\n  --max-kl sets the limit."
    if (kept := info.clear_choices) is not None and kept < gate.min_agreement:
        return f"it keeps {kept:.1%} of the source's clear choices; the gate asks for {gate.min_agreement:.1%}"
    for each in found:
        if (divergence := each.divergences.mean()) > _ONE_CONTINUATION * info.max_kl:
            return f"for {each.label}, its KL divergence is {divergence:.2g}, and the limit is {info.max_kl:g}"
        if (snr_db := decibels(each.signal, each.noise)) < GROSS_SNR_DB:
            return f"for {each.label}, its scores are as much error as signal ({snr_db:.1f} dB SNR)"
    parted = [each for each in partings if each]
    return parted[0] if len(parted) > _PARTED_SHARE * len(partings) else None


def _followed(generator: TokenGenerator, case: Case) -> Array:
    """The scores under teacher forcing. Before the last token, a language model's rows change places, as beams do."""
    tokens, kept = case.outputs[TOKENS][:, :-1], case.outputs[LOGITS].shape[1]
    stepper, order = generator.stepper(case.inputs), np.arange(len(tokens))
    at_once = max(1, tokens.shape[1] - _STEPPED)
    if generator.continues_prompt and generator.config.rope_switches:  # What is read at once then affects the scores.
        at_once = min(case.inputs[IDS].shape[1], tokens.shape[1])
    scores = [stepper.advance(tokens[:, :at_once], max(1, kept - (tokens.shape[1] - at_once)))]
    for place in range(at_once, tokens.shape[1]):
        if generator.continues_prompt and place == tokens.shape[1] - 1:
            stepper.reorder(order := order[::-1])
        scores.append(stepper.advance(tokens[order, place : place + 1])[order])
    return np.concatenate(scores, 1)[:, -kept:]


def _compare(generator: TokenGenerator, case: Case, continuation: Continuation, got: Array, tie: float) -> _Compared:
    expected, got = (each.reshape(-1, each.shape[-1]) for each in (case.outputs[LOGITS], got))
    top, rest = expected.argmax(-1), expected.copy()
    rest[np.arange(len(top)), top] = -np.inf
    leads, finite = expected.max(-1) - rest.max(-1), np.isfinite(expected).all(0)
    some = slice(None, None, 1 + len(top) // 16)
    signal, noise = (float(each[some][:, finite].var(-1).sum()) for each in (expected, got - expected))
    run = _free_run(generator, case, continuation, tie)
    divergences = Probabilities(expected).divergences(got)
    return _Compared(continuation.label, divergences, got.argmax(-1) == top, leads, signal, noise, *run)


def _free_run(
    generator: TokenGenerator, case: Case, continuation: Continuation, tie: float
) -> tuple[int, int, str | None]:
    """How many of how many tokens are those of `generate()`, and where they part if the source's choice was clear."""
    if not continuation.written or continuation.seek is not None:
        return 0, 0, None
    least = {"min_new_tokens": continuation.written} if generator.continues_prompt else {}
    options = {"max_new_tokens": continuation.written, "return_timestamps": continuation.with_times} | least
    generation = generator.begin(case.inputs, generator.options(options))
    expected, start = case.outputs[TOKENS], generation.state.start
    for tokens in generation.steps:
        length = min(tokens.shape[1], expected.shape[1])
        if (differences := np.argwhere((tokens[:, :length] != expected[:, :length]).T)).size:
            place, row = differences[0]
            theirs, ours = expected[row, place], tokens[row, place]
            scores = _ruled_scores(case, place, generation.state)[row]
            text = _other_token(continuation, place, ours, theirs)
            is_tie = abs(scores[theirs] - scores[ours]) <= tie
            return max(0, place - start), expected.shape[1] - start, None if is_tie else text
    got, wanted = tokens.shape[1], expected.shape[1]
    text = f"for {continuation.label}, it stops after {got} tokens, and generate() after {wanted}"
    return length - start, wanted - start, text if got != wanted else None


def _long_form_run(
    generator: TokenGenerator, continuations: Sequence[Continuation], ties: Sequence[float]
) -> tuple[float | None, str | None]:
    """The share of the source's text tokens that it keeps of the long recording, and where they clearly part."""
    windows = [(each, tie) for each, tie in zip(continuations, ties, strict=True) if each.seek is not None]
    if not windows or (speech := generator.config.speech) is None:
        return None, None
    cases = [read_case(continuation.path) for continuation, _ in windows]
    recording, like = cases[0].outputs[RECORDING], cases[0].inputs

    def window_at(seek: int) -> tuple[Tensors, int] | None:
        frames = min(recording.shape[-1] - seek, like[features_name(like)].shape[-1])
        return (window_inputs(recording, seek, like), frames) if frames > 0 else None

    got = list(transcribe_windows(window_at, speech.tick / _FRAMES_PER_TICK, generator, generator.options({})))
    expected = [case.outputs[TOKENS][0].tolist() for case in cases]
    start, end = got[0].state.start, min(generator.rules.stop, default=speech.untimed)
    theirs = [token for row in expected for token in row[start:] if token < end]
    ours = [token for window in got for token in window.tokens[start:] if token < end]
    kept = difflib.SequenceMatcher(None, theirs, ours, autojunk=False).ratio()
    for (continuation, tie), case, row, window in zip(windows, cases, expected, got, strict=False):
        if window.seek != continuation.seek:
            return kept, f"{continuation.label} begins at frame {window.seek}, and in generate() at {continuation.seek}"
        if window.tokens != row:
            return kept, _parting(case, continuation, window, tie)
    miscount = f"it transcribes a long recording in {len(got)} windows, and generate() in {len(windows)}"
    return kept, None if len(got) == len(windows) else miscount


def _parting(case: Case, continuation: Continuation, window: WindowTranscript, tie: float) -> str | None:
    """Where the tokens part. None at a tie: later windows may then begin elsewhere, so they cannot be compared."""
    expected = case.outputs[TOKENS][0].tolist()
    for place, (theirs, ours) in enumerate(zip(expected, window.tokens, strict=False)):
        if theirs != ours:
            scores = _ruled_scores(case, place, window.state)[0]
            text = _other_token(continuation, place, ours, theirs)
            return None if abs(scores[theirs] - scores[ours]) <= tie else text
    return f"for {continuation.label}, it stops after {len(window.tokens)} tokens, and generate() after {len(expected)}"


def _other_token(continuation: Continuation, place: int, ours: int, theirs: int) -> str:
    return f"for {continuation.label}, it generates token {ours} at place {place}, where generate() gives {theirs}"


def _ruled_scores(case: Case, place: int, state: DecodingState) -> Array:
    """The source's processed scores, from which the token at this place followed."""
    tokens = case.outputs[TOKENS]
    scores: Array = case.outputs[LOGITS][:, place - tokens.shape[1]]
    return scores if place < state.start else by_the_rules(scores, tokens[:, :place], state)
