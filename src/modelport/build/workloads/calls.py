"""The plainest workload, which the others extend: each call of an entry stands alone."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelport.build.core.table import Step
from modelport.build.reference.reference import EntryReference, SharedSamples
from modelport.build.system.timing import Timing
from modelport.build.verify.sequence import Check, Trial, judge
from modelport.build.verify.stored import StoredGate
from modelport.build.verify.verdict import Verdict
from modelport.build.verify.verifier import Verifier
from modelport.build.workers import artifact_tasks, source_tasks
from modelport.build.workers.run import Run
from modelport.runtime.engines.runner import Artifact
from modelport.runtime.rpc.worker import Executor

FEW_TOKENS: dict[str, Any] = {"max_new_tokens": 4, "do_sample": False}


@dataclass(frozen=True)
class Generated:
    """What the generator that passed the gate makes of the Case file `inputs`, with the options FEW_TOKENS."""

    inputs: Path
    tokens: list[list[int]]


@dataclass(frozen=True)
class Assembly:
    """All the entries of one artifact, here or in the emulator of a `platform`. `open` gives a worker that has them."""

    artifact: Artifact
    precision: str
    has_kv_cache: bool
    platform: str | None
    open: Callable[[], Executor]


class Workload:
    """How a run's model is checked, timed and calibrated."""

    generates = False
    is_language_model = False

    def __init__(self, run: Run) -> None:
        self.run = run
        self.runtime_options: dict[str, Any] = {}
        self._checked = {entry.name: entry.shared for entry in run.reference.entries}

    @functools.cached_property
    def verifiers(self) -> dict[str, Verifier]:
        return {entry.name: Verifier(self.run, entry.name) for entry in self.run.reference.entries}

    def frameworks(self, entry: EntryReference) -> tuple[str, ...]:
        """What a route may start from, the best first."""
        return (entry.framework,)

    # Checks

    def takes_empty_axes(self, entry: EntryReference) -> bool:
        return True

    def needs_holdout(self, has_kv_cache: bool) -> bool:
        """Whether it takes the user's samples to judge a lossy artifact."""
        return True

    def feeds_generation(self, entry: str) -> bool:
        """Whether the entry is judged lossy by what is generated from its outputs, and not on a hold-out of its own."""
        return False

    def checks_over_calls(self, entry: str) -> tuple[Check, ...]:
        return ()

    def check_entry(self, trial: Trial) -> Verdict:
        trial = dataclasses.replace(trial, feeds_generation=self.feeds_generation(trial.entry))
        return judge(self.verifiers[trial.entry], trial, self.checks_over_calls(trial.entry))

    def check_together(self, assembly: Assembly) -> Verdict | None:
        """None if the entries do not work together."""
        return None

    def cautions(self, has_kv_cache: bool) -> list[str]:
        """Each follows an artifact's name."""
        return []

    # The timed call

    def warm_up(self, worker: Executor, entry: EntryReference, streams: int) -> None:
        worker.call(artifact_tasks.load_for_timing, self.run.folder, entry.name, entry.timing, streams, entry.calls)

    def load_whole_for_timing(self, worker: Executor, streams: int) -> None:
        """For a timed call that takes all the entries. Each has had its `warm_up`."""

    def load_source_for_timing(self) -> None:
        self.run.source.call(source_tasks.load_for_timing, self.run.folder, self.run.reference.entries)

    def fixed_sizes(self) -> dict[str, dict[str, int]]:
        """By entry, the dynamic axes that have one size in every timed call."""
        return {entry.name: entry.fixed_sizes for entry in self.run.reference.entries if entry.fixed_sizes}

    def speeds(self, timing: Timing) -> dict[str, Any]:
        """Further fields of a candidate in the report."""
        return {}

    # Calibration

    def samples_for(self, step: Step, entry: str, is_tuned: bool) -> SharedSamples:
        """Only a step that is tuned on the samples needs them all. The others always get the checked ones."""
        if not (is_tuned and step.uses_samples):
            return self._checked[entry]
        self.run.run_holdout()
        return self.run.reference.entry(entry).shared

    def kv_cache_pairs(self, entry: EntryReference) -> dict[str, str]:
        """The outputs and inputs that are its KV cache."""
        return {}

    # The bundle

    def golden_inputs(self, entry: EntryReference) -> tuple[tuple[Path, ...], bool]:
        """With whether large ones are to be thinned."""
        return entry.golden, False

    def stored_gate(self, stored: StoredGate, has_lossy_kv_cache: bool) -> StoredGate:
        """With what `tune` needs for the checks over calls."""
        return stored

    def generate_a_little(self, worker: Executor) -> Generated | None:
        return None
