"""Turn samples into inputs by a task's own preprocessing, so that no processor is needed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelport.build.encoders.encoder import Encoder
from modelport.build.samples.read import Sample
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature
from modelport.runtime.generation.rules import PIXELS, TOKENS
from modelport.runtime.tasks.kinds.transcribe import spell
from modelport.runtime.tasks.readers import open_reader
from modelport.runtime.tasks.record import TOKENIZER, TaskRecord, TextPreprocessing
from modelport.runtime.tasks.texts import TextReader
from modelport.runtime.tasks.tiling import tile_pixels


class TaskEncoder(Encoder):
    def __init__(self, record: TaskRecord, assets: Path) -> None:
        self._record, self._reader = record, open_reader(record, assets, Signature(()))
        self._is_spelt = record.name == "transcribe" and record.outputs != (TOKENS,)
        self._texts = TextReader(TextPreprocessing(), assets / TOKENIZER, "") if record.outputs == (TOKENS,) else None
        self.sample_rate = record.sound.rate if record.sound else None
        self.labels = () if self._is_spelt else record.labels

    def encode(self, sample: Sample, parameters: Sequence[str], declared: Signature | None) -> Any:
        if sample.kind == "arrays":
            return sample.data
        if sample.kind == "image" and (tiling := self._record.tiling):
            return {PIXELS: tile_pixels(tiling, sample.data)[-1][None]}
        if sample.kind != self._record.medium:
            raise InputError(f"{sample.name} is {sample.kind}, but this model takes {self._record.medium}.")
        (row,) = self._reader.read([sample.data])
        if row.note and sample.kind == "audio":
            self.cut_short = (*self.cut_short, f"{sample.name} ({len(sample.data) / (self.sample_rate or 1):.1f} s)")
        dtypes = {spec.name: spec.dtype for spec in declared.inputs} if declared else {}
        taken = {name: array for name, array in row.inputs.items() if name in parameters}
        return {name: array[None].astype(dtypes.get(name, array.dtype)) for name, array in taken.items()}

    def transcribe(self, ids: Sequence[int]) -> str | None:
        return spell(self._record.labels, ids) if self._is_spelt else None

    def decode(self, ids: Sequence[int]) -> str | None:
        return str(self._texts.tokenizer.decode(list(ids), skip_special_tokens=True)).strip() if self._texts else None
