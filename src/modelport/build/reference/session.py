"""The opened source model of one run, and where each of its entries gets its samples."""

import dataclasses
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelport.build.core.request import SourceRef
from modelport.build.reference.binding import encode_samples
from modelport.build.reference.forms import Forms
from modelport.build.reference.made_up import make_up_samples
from modelport.build.reference.parts import Parts
from modelport.build.reference.prepare import PreparedEntry
from modelport.build.samples import gather
from modelport.build.samples.read import Sample
from modelport.build.sources.source import Lifted, Source
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.forms import CallForm
from modelport.runtime.core.tensors import Tensors

_FEW_RUNS = 6


@dataclass
class Session:
    """The opened source of one run. `given` are the samples that a Python caller passed."""

    ref: SourceRef
    source: Source
    given: Any
    prepared: dict[str, PreparedEntry] = field(default_factory=dict)
    captured: Parts | None = None
    forms: Forms | None = None
    _asked_about_writes: set[str] = field(default_factory=set)
    _dummy_samples: dict[tuple[str, tuple[str, ...]], list[Sample]] = field(default_factory=dict)

    @property
    def has_real_samples(self) -> bool:
        return bool(self.ref.samples or self.given is not None or self.source.samples) and not self.ref.synthetic

    def has_real_samples_for(self, entry: str) -> bool:
        own = self.source.entry_samples.get(entry)
        if own is None or not self.has_real_samples:
            return self.has_real_samples
        return any(map(own.takes, itertools.islice(self._found(entry, None), 1)))

    def real_samples(self, entry: str) -> Iterable[Sample]:
        """All the user's own that this entry takes."""
        return self._found(entry, None) if self.has_real_samples_for(entry) else ()

    def lift(self) -> None:
        """Once, make each entry a function of a fixed set of tensors."""
        source = self.source
        if self.forms:
            return
        self.forms = Forms(source)
        for name in [] if source.whole else list(source.entries):
            self._lift_entry(name)
            self._note_writes(name, self._encoded(name, None))
            if name not in source.state and not source.reference_generator:
                samples = self._as_given(name, None) if self.ref.samples or self.given or source.samples else ()
                self.forms.find(name, samples, are_at_hand=self.given is not None)

    def _lift_entry(self, name: str) -> None:
        source, entry = self.source, self.source.entries[name]
        source.state.setdefault(name, {})  # So that the samples come in their order, as a stream's do.
        try:
            samples = encode_samples(source.encoder, entry, itertools.islice(self._as_given(name, None), _FEW_RUNS))
            lifted = entry.lift(samples, has_state=bool(source.state[name] or source.reference_generator))
        except Exception:  # Running the samples will say what is wrong with them.
            lifted = Lifted(entry)
        source.entries[name] = lifted.entry
        if lifted.state:
            source.state[name], source.forms[name] = lifted.state, CallForm(kept_state=True)
        elif not source.state[name]:
            del source.state[name]

    def _note_writes(self, name: str, samples: Iterable[Sample]) -> None:
        source, entry = self.source, self.source.entries[name]
        if name in source.state or source.reference_generator or name in self._asked_about_writes:
            return
        self._asked_about_writes.add(name)
        try:
            writes = entry.give_written_inputs(itertools.islice(samples, _FEW_RUNS))
        except InputError:  # Running the samples will say what is wrong with them.
            return
        if writes:
            source.forms[name] = dataclasses.replace(source.forms.get(name, CallForm()), written=writes)
            source.warnings.append(
                f"The model writes into its input {' and '.join(writes.values())}, and so does the loaded model. "
                f"The artifact's own file gives the new values as the output {' and '.join(writes)}."
            )

    def _encoded(self, name: str, parts: Parts | None) -> Iterator[Sample]:
        given, is_captured = self._as_given(name, parts), parts is not None and name in parts.calls
        yield from given if is_captured else encode_samples(self.source.encoder, self.source.entries[name], given)

    def samples(self, entry: str | None, parts: Parts | None = None) -> Iterable[Sample]:
        """An entry's samples, or with None the whole model's."""
        if entry is None or self.forms is None:
            return self._as_given(entry, parts)
        return self.forms.shaped(entry, self._as_given(self.forms.origin_of(entry), parts))

    def _as_given(self, entry: str | None, parts: Parts | None) -> Iterable[Sample]:
        if entry is None or (own := self.source.entry_samples.get(entry)) is None:
            return self._found(entry, parts)
        return itertools.islice(self._found(entry, None), own.most) if self.has_real_samples_for(entry) else own.made_up

    def _found(self, entry: str | None, parts: Parts | None) -> Iterable[Sample]:
        source, names, streaming = self.source, list(self.source.entries), entry in self.source.state
        if parts and entry in parts.calls:
            return parts.samples(entry)
        if entry and source.whole and source.whole.required and not source.whole.is_entry(entry):
            raise InputError(f'The whole model never calls "{entry}" on these samples. Add one that reaches it.')
        if files := self.ref.samples:
            if entry and len(names) > 1 and (files.path / entry).is_dir():
                files = dataclasses.replace(files, path=files.path / entry)
            if not streaming:
                return gather.shuffled(gather.from_files(files, source.encoder.sample_rate, source.encoder.labels))
            rate, seconds = source.constants.get("sample_rate"), source.constants.get("chunk_seconds")
            read = gather.from_files(
                dataclasses.replace(files, sample_rate=files.sample_rate or rate), source.encoder.sample_rate
            )
            return gather.cut_audio(read, rate, seconds) if rate and seconds else read
        if self.given is not None or source.samples:
            objects = source.samples() if self.given is None and source.samples else self.given
            if isinstance(objects, list | tuple):  # They are read several times, and may have been slow to load.
                self.given = objects
            return gather.from_objects(objects, entry, names, ordered=streaming)
        declared, state = source.entries[entry].declared if entry else None, source.state.get(entry or "", {}).values()
        if made_up := source.encoder.dummy_samples() or (entry and declared and self._made_up(entry, tuple(state))):
            return made_up
        raise InputError(f"{source.name} needs samples of its inputs. Add --samples PATH, or define get_samples().")

    def _made_up(self, entry: str, state: tuple[str, ...]) -> list[Sample]:
        if (entry, state) not in self._dummy_samples:
            self._dummy_samples[entry, state] = make_up_samples(self.source.entries[entry], state)
        return self._dummy_samples[entry, state]

    def parts(self) -> Parts | None:
        """None unless the entries' inputs are to be captured from runs of the whole model."""
        whole, files = self.source.whole, self.ref.samples
        by_entry = files and any((files.path / name).is_dir() for name in self.source.entries)
        if whole is None or (by_entry and not whole.required):
            return None
        parts = Parts(whole, self.source.encoder, self.ref.dynamic)
        return parts if parts.reaches_several(self.samples(None), self.source.state) else None

    def new_entry(self, name: str, folder: Path, parts: Parts | None) -> PreparedEntry:
        if self.source.whole:
            self._note_writes(name, self._encoded(name, parts))
        prepared = PreparedEntry(self.source, name, folder, captured=parts is not None and name in parts.calls)
        prepared.varying = self.source.likely_axes | (self.forms.varying_axes(name) if self.forms else frozenset())
        return prepared

    def first_calls(self, folder: Path, count: int) -> Iterator[tuple[str, Tensors]]:
        """Each entry's first few calls, which also teach it how its arguments are nested."""
        self.lift()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if parts := self.parts():
                parts.run(itertools.islice(self.samples(None), _FEW_RUNS), Path(scratch) / "whole", lossy=False)
            for name in self.source.entries:
                calls = self.new_entry(name, Path(scratch), parts).bound(self.samples(name, parts))
                yield from ((name, inputs) for _, inputs in itertools.islice(calls, count))
