"""One run of batch inference: answer the chunks that the checkpoint lacks, and then write the whole table."""

import dataclasses
import hashlib
import itertools
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import modelport
from modelport.batch.inference.answering import Answerer
from modelport.batch.inference.checkpoint import Checkpoint, checkpoint_path, open_checkpoint
from modelport.batch.inference.items import FileWithText, Item, Question, ask, with_text_column
from modelport.batch.inference.readers import FILE_NAME, open_folder, open_table
from modelport.batch.inference.table import RowBatch
from modelport.batch.inference.writers import WRITERS
from modelport.build.samples.kinds import PARQUET, kind_of
from modelport.build.system.staging import already_exists, check_file_destination, staged_file
from modelport.runtime.bundle.open import Bundle, open_bundle
from modelport.runtime.core.digest import digest
from modelport.runtime.core.errors import InputError, require
from modelport.runtime.core.progress import Progress
from modelport.runtime.model.load import load_opened
from modelport.runtime.tasks.kinds.generate import IS_WHOLE, QUESTION, with_question
from modelport.runtime.tasks.record import TaskRecord

Chunks: TypeAlias = Iterator[tuple[int, list[Item]]]

_PROGRESS_SECONDS = 2.0


@dataclass(frozen=True)
class InferenceJob:
    """`options` are those of `predict`. `text_columns` or `file_column` say what the model reads."""

    bundle: Path
    input: Path
    output: Path
    options: Mapping[str, Any] = field(default_factory=dict)
    chat: bool = False
    text_columns: Sequence[str] = ()
    file_column: str | None = None
    answer_column: str = "answer"
    artifact: str | None = None
    threads: int | None = None
    force: bool = False

    @property
    def error_column(self) -> str:
        return "error" if self.answer_column == "answer" else f"{self.answer_column}_error"


# Answers the numbered chunks, in any order.
Executor: TypeAlias = Callable[[InferenceJob, Bundle, Chunks], Iterator[tuple[int, bytes]]]


@dataclass(frozen=True)
class Outcome:
    """Of all `rows`, an earlier run had answered the `resumed` ones."""

    output: str
    rows: int
    resumed: int
    failed: int
    first_error: str | None


def answer_here(job: InferenceJob, bundle: Bundle, chunks: Chunks) -> Iterator[tuple[int, bytes]]:
    answerer = Answerer(load_opened(bundle, job.artifact, job.threads), job.options, job.chat, bool(job.text_columns))
    for number, items in chunks:
        yield number, answerer(items).to_bytes()


def run_job(job: InferenceJob, execute: Executor, progress: Progress) -> Outcome:
    _check_output(job)
    bundle = open_bundle(job.bundle)
    if (task := bundle.manifest.task) is None:
        raise InputError("The bundle has no task, so it takes only tensors. Use --samples, or build it with --task.")
    task = task.towers.text if task.towers and job.text_columns else task
    job = dataclasses.replace(job, options=with_question(task, job.options))
    if QUESTION in job.options:
        task = dataclasses.replace(task, medium="image")
    elif task.tiling and job.file_column and job.text_columns:  # As with --prompt, an answer is only the new text.
        task = dataclasses.replace(task, medium="image")
        job = dataclasses.replace(job, options={IS_WHOLE: False, **job.options})
    elif task.tiling and (job.file_column or any(kind_of(each) == "image" for each in job.input.glob("*"))):
        raise InputError(
            'Say what to do with each image, as in --prompt "Describe it.", or name a --text-column of questions.'
        )
    progress(f"Reading {job.input}")
    question = _question(job, task)
    for note in question.table.notes:
        warnings.warn(note, stacklevel=2)
    before = _stamps(question)
    sizes, contents = _survey(question, task)
    identity = [modelport.__version__, bundle.manifest, bundle.artifact(job.artifact).name, job.options, job.chat]
    with open_checkpoint(job.output, digest([*identity, contents])) as checkpoint:
        saved = checkpoint.saved()
        if job.output.exists() and not job.force and len(saved) < len(sizes):
            raise already_exists(job.output)
        if not saved and checkpoint.has_other_jobs():
            warnings.warn("An unfinished run had another input, model or options. This one starts over.", stacklevel=2)
        resumed = sum(sizes[number] for number in saved)
        if len(saved) < len(sizes):
            meter = _Meter(progress, sum(sizes), resumed, question.columns)
            chunks = ((number, items) for number, items in enumerate(question.chunks(task)) if number not in saved)
            for number, answered in execute(job, bundle, chunks):
                _check_unchanged(question, before)
                checkpoint.save(number, answered)
                meter.advance(sizes[number])
        progress(f"Writing {job.output}")
        with staged_file(job.output) as staged:
            _write(job, staged, question, task, checkpoint)
            _check_unchanged(question, before)
        return _outcome(job, checkpoint, resumed)


def _check_output(job: InferenceJob) -> None:
    suffix = job.output.suffix.lower()
    if suffix not in WRITERS:
        raise InputError(f"--input writes a table, and {job.output} is none. End it in .parquet, .jsonl or .csv.")
    if suffix in PARQUET:
        require("pyarrow", "parquet", "Writing Parquet")
    check_file_destination(job.output)
    if job.output.resolve() == job.input.resolve():
        raise InputError(f"{job.output} is the input. Choose another output.")
    # A run may have been killed between writing its output and removing its checkpoint.
    if job.output.exists() and not job.force and not checkpoint_path(job.output).exists():
        raise already_exists(job.output)


def _question(job: InferenceJob, task: TaskRecord) -> Question:
    if task.tiling and task.medium == "image" and job.text_columns:
        if QUESTION in job.options or job.text_columns[1:]:
            raise InputError("Each image takes one question. Give --prompt, or one --text-column.")
        return with_text_column(_question(dataclasses.replace(job, text_columns=()), task), task, job.text_columns[0])
    named = [*job.text_columns, *filter(None, [job.file_column])]
    if job.file_column if task.medium == "text" else job.text_columns:
        flag = "--text-column" if task.medium == "text" else "--file-column"
        raise InputError(f"This model takes {task.medium}. Name its column with {flag}.")
    if not job.input.is_dir():
        question = ask(open_table(job.input, named), task, named)
    else:
        table, lists_files = open_folder(job.input, task.medium, named, job.output)
        if lists_files and named:
            raise InputError(f"{job.input} is a folder of files, and has no columns to name. Give a table instead.")
        question = Question(table, (FILE_NAME,), job.input) if lists_files else ask(table, task, named)
    if taken := {job.answer_column, job.error_column}.intersection(question.table.columns):
        raise InputError(
            f'{job.input} has a column "{min(taken)}" already. Name the new one, as in --answer-column prediction.'
        )
    return question


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _stamps(question: Question) -> list[tuple[int, int] | None]:
    """Those of the table's own file, which is read several times. A folder's list of files is made only once."""
    is_listing = question.columns == question.table.columns == (FILE_NAME,) and question.table.path.is_dir()
    return [] if is_listing else list(map(_stamp, question.table.files))


def _check_unchanged(question: Question, before: list[tuple[int, int] | None]) -> None:
    if _stamps(question) != before:
        raise InputError(f"{question.table.path} changed while it was read. Run again when it is complete.")


def _survey(question: Question, task: TaskRecord) -> tuple[list[int], str]:
    """Each chunk's number of rows, and a digest of all that the model will read."""
    sizes, contents = [], hashlib.sha256()
    for items in question.chunks(task):
        sizes.append(len(items))
        contents.update(ascii(list(map(_described, items))).encode())
    return sizes, contents.hexdigest()


def _described(item: Item) -> object:
    if isinstance(item, FileWithText):
        return _described(item.file), item.text
    return (str(item.resolve()), _stamp(item)) if isinstance(item, Path) else item


class _Meter:
    def __init__(self, progress: Progress, total: int, done: int, columns: Sequence[str]) -> None:
        self._progress, self._total, self._done, self._resumed = progress, total, done, done
        self._started = self._shown = time.monotonic()
        resuming = f", resuming after {done:,}" if done else ""
        progress(f"Answering {total:,} rows from {' and '.join(map(repr, columns))}{resuming}")

    def advance(self, rows: int) -> None:
        self._done += rows
        if (now := time.monotonic()) - self._shown >= _PROGRESS_SECONDS:
            self._shown = now
            rate = (self._done - self._resumed) / (now - self._started)
            left = (self._total - self._done) / rate
            speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
            self._progress(f"{self._done:,} of {self._total:,} rows, {speed} a second, {left:,.0f} s left")


def _write(job: InferenceJob, path: Path, question: Question, task: TaskRecord, checkpoint: Checkpoint) -> None:
    table, suffix = question.table, job.output.suffix.lower()

    def batches() -> Iterator[RowBatch]:
        found = (pair for chunk in checkpoint for pair in zip(chunk.answers, chunk.errors, strict=True))
        for batch in table.batches():
            pairs = list(itertools.islice(found, len(batch.errors)))
            added = {job.answer_column: [each[0] for each in pairs], job.error_column: [each[1] for each in pairs]}
            yield RowBatch({**batch.columns, **added}, batch.errors)

    columns: dict[str, Any] = dict.fromkeys((*table.columns, job.answer_column, job.error_column))
    if suffix in PARQUET:
        import pyarrow

        if table.schema or table.is_delimited:
            types = table.schema.types if table.schema else itertools.repeat(pyarrow.string())
            columns |= dict(zip(table.columns, types, strict=False))
        if task.name == "embed" and "candidate_labels" not in job.options:
            vector = pyarrow.list_(pyarrow.float32())
            is_by_token = task.embedding and task.embedding.multi_vector
            columns[job.answer_column] = pyarrow.list_(vector) if is_by_token else vector
        columns[job.error_column] = pyarrow.string()
    WRITERS[suffix](path, columns, batches)


def _outcome(job: InferenceJob, checkpoint: Checkpoint, resumed: int) -> Outcome:
    """Also warns of rows whose input was cut."""
    rows = failed = noted = 0
    first_error = first_note = None
    for chunk in checkpoint:
        errors = [f"row {rows + place:,}: {error}" for place, error in enumerate(chunk.errors, 1) if error]
        notes = [f"Row {rows + place + 1:,} {note}" for place, note in chunk.notes]
        first_error, first_note = first_error or next(iter(errors), None), first_note or next(iter(notes), None)
        rows, failed, noted = rows + len(chunk.errors), failed + len(errors), noted + len(notes)
    if first_note:
        warnings.warn(first_note + (f" (with {noted - 1:,} more)." if noted > 1 else "."), stacklevel=2)
    return Outcome(str(job.output), rows, resumed, failed, first_error)
