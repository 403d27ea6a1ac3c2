"""The workers' tasks for a model that generates: make its continuations, hold a candidate to them, and time it."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from modelport.build.reference.continuations import ContinuationWriter
from modelport.build.reference.image_continuations import ImageContinuationWriter
from modelport.build.reference.reference import Continuation, Reference
from modelport.build.system import stopwatch
from modelport.build.system.records import save_record
from modelport.build.verify.generation import check_exact_generation, check_generation
from modelport.build.verify.verdict import Verdict
from modelport.build.workers.artifact_tasks import opened
from modelport.build.workers.source_tasks import session_of, source_of
from modelport.build.workloads.calls import FEW_TOKENS, Generated
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Tensors, read_case
from modelport.runtime.engines.runner import call_by_name, kv_cache_of
from modelport.runtime.generation.generator import DecoderEntry, TokenGenerator, read_rules
from modelport.runtime.generation.rules import DECODER, ENCODER, FORWARD, GENERATION_CONFIG, IMAGE_ENCODER, RULES
from modelport.runtime.rpc.memory import give_back_memory

TIMED_TOKENS = 32


def can_generate(folder: Path) -> bool:
    return source_of(folder).reference_generator is not None


def write_continuations(folder: Path, reference: Reference, lossy: bool, target: Path) -> None:
    session = session_of(folder)
    assert session.source.reference_generator is not None
    is_real = session.has_real_samples_for(reference.entries[0].name)
    writer = ContinuationWriter(session.source.reference_generator, reference, is_real, target)
    continuations = writer.for_lossy_gate() if lossy else writer.for_exact_gate()
    if reference.is_language_model and not lossy and not continuations.problem:
        # Decoding by the bundle's rules has to give generate()'s tokens before any artifact is held to them.
        entry = DecoderEntry(session.source.entries[FORWARD], reference.entries[0].signature)
        generator = TokenGenerator(reference.constants, entry, image_encoder=session.source.entries.get(IMAGE_ENCODER))
        verdict = check_exact_generation(generator, continuations.passages[:1], Gate())
        continuations = dataclasses.replace(
            continuations, problem=verdict.reason and f"its generate() has ways of its own ({verdict.reason})"
        )
    if reference.takes_images and not continuations.problem:
        images = ImageContinuationWriter(session.source, reference, target)
        if lossy:
            continuations = images.for_lossy_gate(continuations, session.real_samples(IMAGE_ENCODER))
        else:
            continuations = images.for_exact_gate(continuations)
    save_record(target, continuations)
    give_back_memory()


def stop_generating(folder: Path) -> None:
    source = source_of(folder)
    source.reference_generator = None
    for name in (RULES, GENERATION_CONFIG):
        source.constants.pop(name, None)
    if source.task and source.task.record.name == "generate" and not source.task.is_asked:
        source.task = None


def open_generator(reference: Reference) -> TokenGenerator:
    """With the entries that this worker has open."""
    entry = reference.entry(FORWARD if reference.is_language_model else DECODER)
    runner, signature = opened(entry.name)
    decoder = DecoderEntry(functools.partial(call_by_name, runner, signature), signature, kv_cache_of(runner))
    if entry.streams is None:
        return TokenGenerator(reference.constants, decoder, image_encoder=_encode_tile)
    decoder = dataclasses.replace(decoder, pairs=entry.streams.pairs, initial=read_case(entry.streams.initial).inputs)
    return TokenGenerator(reference.constants, decoder, functools.partial(call_by_name, *opened(ENCODER)))


def _encode_tile(inputs: Tensors) -> Tensors:
    return call_by_name(*opened(IMAGE_ENCODER), inputs)


def check(
    reference: Reference, exact: Sequence[Continuation], held: Sequence[Continuation], precision: str, gate: Gate
) -> Verdict:
    return check_generation(open_generator(reference), exact, held, precision, gate)


def generate_a_little(reference: Reference, inputs: Path) -> Generated:
    generator = open_generator(reference)
    return Generated(inputs, generator.begin(read_case(inputs).inputs, generator.options(FEW_TOKENS)).finish().tolist())


def count_timed_tokens(constants: Mapping[str, Any]) -> int:
    rules, config = read_rules(constants)
    return max(2, min(TIMED_TOKENS, (config.context or 1 << 30) // 2 - len(rules.prompt)))


def load_for_timing(folder: Path, reference: Reference, typical: Path, streams: int) -> None:
    time_generator(folder, open_generator(reference), reference.constants, typical, streams)


def time_generator(
    folder: Path, generator: TokenGenerator, constants: Mapping[str, Any], typical: Path, streams: int
) -> None:
    count = count_timed_tokens(constants)
    options = generator.options({"max_new_tokens": count, "min_new_tokens": count})

    def generate(inputs: Tensors, note: Callable[[], None]) -> None:
        for _ in generator.begin(inputs, options).steps:
            note()

    _load(folder, typical, generate, streams)


def load_source_for_timing(folder: Path, reference: Reference, typical: Path) -> None:
    generator, count = source_of(folder).reference_generator, count_timed_tokens(reference.constants)
    assert generator is not None
    _load(folder, typical, lambda inputs, note: generator.generate(inputs, count, is_full=True, on_token=note), 1)


def _load(folder: Path, typical: Path, generate: Callable[[Tensors, Callable[[], None]], object], streams: int) -> None:
    shares: list[float] = []

    def call(inputs: Tensors) -> None:
        times = [time.perf_counter()]
        generate(inputs, lambda: times.append(time.perf_counter()))
        shares.append((times[1] - times[0]) / (time.perf_counter() - times[0]))

    stopwatch.load(folder, "generation", call, [typical], streams, first_shares=shares)
