"""A model that generates: it is also held to the source's own continuations, and timed by the token."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from modelport.build.core.table import Step
from modelport.build.reference.reference import Continuations, EntryReference, SharedSamples
from modelport.build.sources.source import LANGUAGE_MODEL
from modelport.build.system.records import load_record
from modelport.build.system.timing import Timing
from modelport.build.verify.sequence import Check, Trial
from modelport.build.verify.stored import StoredGate
from modelport.build.verify.verdict import USABLE, Verdict
from modelport.build.workers.run import Run
from modelport.build.workloads import generation_tasks
from modelport.build.workloads.calls import Assembly, Generated
from modelport.build.workloads.parts import Parts
from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.engines.runner import GENERATES
from modelport.runtime.generation.rules import IMAGE_ENCODER
from modelport.runtime.rpc.worker import Executor

_FEW_IMAGES = (
    "The samples have fewer than 8 images, so drawings were added, and the image encoder was kept in 16 bits or more. "
    "Give a folder of images as --samples to try it in int8."
)


def source_continuations(run: Run, lossy: bool) -> Continuations:
    """For one of the two gates."""

    def write(target: Path) -> None:
        run.source.call(generation_tasks.write_continuations, run.folder, run.reference, lossy, target)

    keys = [entry.key for entry in run.reference.entries]
    details = "passages", lossy, keys, run.reference.constants
    return load_record(run.kept(keys[0] if all(keys) else None, details, write), Continuations)


class Generation(Parts):
    """The workload of a model that generates. `continuations` are the exact gate's."""

    generates = True

    def __init__(self, run: Run, continuations: Continuations) -> None:
        super().__init__(run)
        assert continuations.typical is not None
        self.runtime_options = {GENERATES: True}
        self._continuations, self._typical = continuations, continuations.typical

    @functools.cached_property
    def _held(self) -> Continuations:
        """For the lossy gate."""
        if self.needs_holdout(has_kv_cache=True):
            self.run.run_holdout()  # It tells which runs were tuned on.
        try:
            with self.run.doing("hold-out", "Running the model on held-out text"):
                return source_continuations(self.run, lossy=True)
        except StepError as error:
            raise InputError(f"The model could not be run on its samples: {error}") from error

    def takes_empty_axes(self, entry: EntryReference) -> bool:
        return False

    def _check_generation(self, worker: Executor, precision: str, with_images: bool = False) -> Verdict:
        """On the prompts `with_images`, or on the others. The `worker` has all the entries open that those need."""
        run, held = self.run, Continuations() if precision == "fp32" else self._held
        checks, judged = (
            [one for one in each.passages if one.has_images == with_images] for each in (self._continuations, held)
        )
        worker.limited(run.budget.patience)
        try:
            task, gate = generation_tasks.check, run.request.gate
            verdict = worker.call(task, run.reference, checks, judged, precision, gate)
        except StepError as error:
            return Verdict("failed", str(error))
        if not held.own_share or with_images:
            return verdict
        missing = "texts" if held.tiles else "samples"
        lack = f"No {missing} were given" if held.own_share == 1 else "The samples have too little text"
        share = "" if held.own_share == 1 else f"{held.own_share:.0%} of "
        note = f"{lack}, so the model itself generated {share}the text that lossy artifacts were tuned and judged on."
        return dataclasses.replace(verdict, warnings=(note,))

    def warm_up(self, worker: Executor, entry: EntryReference, streams: int) -> None:
        """No entry is timed by itself."""

    def load_whole_for_timing(self, worker: Executor, streams: int) -> None:
        worker.call(generation_tasks.load_for_timing, self.run.folder, self.run.reference, self._typical, streams)

    def load_source_for_timing(self) -> None:
        run = self.run
        run.source.call(generation_tasks.load_source_for_timing, run.folder, run.reference, self._typical)

    def fixed_sizes(self) -> dict[str, dict[str, int]]:
        return {}

    def speeds(self, timing: Timing) -> dict[str, Any]:
        if not timing.first_share:
            return {}
        first = timing.latency * timing.first_share
        later = generation_tasks.count_timed_tokens(self.run.reference.constants) - 1
        return {"first_token_ms": 1000 * first, "tokens_per_second": later / (timing.latency - first)}

    def kv_cache_pairs(self, entry: EntryReference) -> dict[str, str]:
        return entry.streams.pairs if entry.streams else {}

    def stored_gate(self, stored: StoredGate, has_lossy_kv_cache: bool) -> StoredGate:
        stored = super().stored_gate(stored, has_lossy_kv_cache)
        held = self._held.passages if has_lossy_kv_cache else ()
        return dataclasses.replace(stored, passages=self._continuations.passages, held=held, typical=self._typical)

    def generate_a_little(self, worker: Executor) -> Generated | None:
        return worker.call(generation_tasks.generate_a_little, self.run.reference, self._typical)


class LanguageModel(Generation):
    is_language_model = True

    def frameworks(self, entry: EntryReference) -> tuple[str, ...]:
        return LANGUAGE_MODEL, entry.framework

    def needs_holdout(self, has_kv_cache: bool) -> bool:
        """With a KV cache it is judged on text, which the source can generate itself."""
        return not has_kv_cache

    def checks_over_calls(self, entry: str) -> tuple[Check, ...]:
        return *super().checks_over_calls(entry), self._with_generation

    def _with_generation(self, trial: Trial, verdict: Verdict) -> Verdict:
        if not trial.has_kv_cache or trial.calls_only:
            return verdict
        found = self._check_generation(trial.worker, trial.precision)
        is_enough = trial.is_exact and found.status in USABLE
        return verdict if is_enough else dataclasses.replace(found, domain=verdict.domain)

    def cautions(self, has_kv_cache: bool) -> list[str]:
        warning = "has no KV cache, so it generates slowly: it reads the whole text for each token"
        return [] if has_kv_cache else [warning]

    def samples_for(self, step: Step, entry: str, is_tuned: bool) -> SharedSamples:
        if is_tuned and step.uses_continuations:
            return SharedSamples(self._held.calibration, self._held.search, digest=self._held.digest)
        return super().samples_for(step, entry, is_tuned)


class VisionLanguageModel(LanguageModel):
    """Its language model is held to text by itself, and to images together with the image encoder."""

    def frameworks(self, entry: EntryReference) -> tuple[str, ...]:
        return (entry.framework,) if entry.name == IMAGE_ENCODER else super().frameworks(entry)

    def feeds_generation(self, entry: str) -> bool:
        return entry == IMAGE_ENCODER

    def check_together(self, assembly: Assembly) -> Verdict | None:
        if not self._continuations.passages[-1].has_images:
            return Verdict("rejected", "no image fits into the model's context, so nothing shows that it reads them")
        verdict = self._check_generation(assembly.open(), assembly.precision, with_images=True)
        is_made_up = assembly.precision != "fp32" and self._held.tiles and self._held.tiles.is_made_up
        return dataclasses.replace(verdict, warnings=(_FEW_IMAGES,)) if is_made_up else verdict

    def samples_for(self, step: Step, entry: str, is_tuned: bool) -> SharedSamples:
        tiles = self._held.tiles if entry == IMAGE_ENCODER and is_tuned else None
        if tiles and tiles.is_made_up and step.precision == "int8" and not step.has_int16:
            raise StepError("drawings cannot show what int8 does to real images. Give at least 8 as --samples.")
        return tiles if tiles and step.uses_samples else super().samples_for(step, entry, is_tuned)

    def golden_inputs(self, entry: EntryReference) -> tuple[tuple[Path, ...], bool]:
        """A tile can take megabytes."""
        return (entry.golden[:1], False) if entry.name == IMAGE_ENCODER else super().golden_inputs(entry)


class EncoderDecoder(Generation):
    def check_together(self, assembly: Assembly) -> Verdict | None:
        if assembly.has_kv_cache:
            return self._check_generation(assembly.open(), assembly.precision)
        chained = super().check_together(assembly)
        # Without a KV cache, a long recording would take an emulator hours.
        if not (chained and chained.status in USABLE and self._continuations.has_long_recording) or assembly.platform:
            return chained
        found = self._check_generation(assembly.open(), assembly.precision)
        return dataclasses.replace(chained, generation=found.generation) if found.status in USABLE else found

    def golden_inputs(self, entry: EntryReference) -> tuple[tuple[Path, ...], bool]:
        """What an encoder hands its decoder can outweigh the model."""
        return entry.golden[:1], entry.streams is not None
