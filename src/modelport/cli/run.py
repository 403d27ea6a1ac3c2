"""`modelport run`."""

import contextlib
import dataclasses
import functools
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from modelport.cli import flags
from modelport.cli.output import print_json, progress
from modelport.runtime.cli.flags import ArtifactName, BundlePath, Device, Threads
from modelport.runtime.cli.output import plain_warnings, print_error, say
from modelport.runtime.core.errors import InputError

if TYPE_CHECKING:
    from modelport.batch.inference.job import InferenceJob
    from modelport.build.core.request import SampleFiles


def run(
    bundle: BundlePath,
    given: Annotated[
        list[str] | None, Argument(metavar="[INPUT]...", help='Texts, or files of images or audio. "-" reads lines.')
    ] = None,
    table: Annotated[
        Path | None, Option("--input", metavar="TABLE_OR_FOLDER", help="Answer every row or file, into --output.")
    ] = None,
    samples: flags.Samples = None,
    labels: Annotated[
        str | None, Option(metavar="A,B", help="For a model of entailment: labels to choose from.")
    ] = None,
    top_k: Annotated[int | None, Option(metavar="N", min=1, help="How many labels or answers to print.")] = None,
    threshold: Annotated[float | None, Option(min=0, max=1, help="The least score of a detector's box.")] = None,
    iou: Annotated[float | None, Option(min=0, max=1, help="Suppress boxes that overlap by more than this.")] = None,
    max_new_tokens: Annotated[int | None, Option(metavar="N", min=1, help="The most tokens to generate.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="Sample at this temperature. 0 is greedy.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="For sampling.")] = None,
    chat: Annotated[
        bool, Option("--chat", help="Answer each input as a user's message, by the chat template.")
    ] = False,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Show a vision-language model this image with each input.")
    ] = None,
    language: Annotated[
        str | None, Option(metavar="CODE", help="The language that is spoken. Default: detect it.")
    ] = None,
    timestamps: Annotated[bool, Option("--timestamps", help="Print when each part of a transcript is spoken.")] = False,
    word_timestamps: Annotated[bool, Option("--word-timestamps", help="Tell when each word is spoken.")] = False,
    prompt: Annotated[
        str | None,
        Option(
            metavar="TEXT", help="A transcript's names and terms, an embedder's prompt, or a question about images."
        ),
    ] = None,
    no_vad_filter: Annotated[
        bool, Option("--no-vad-filter", help="Transcribe all of a recording, with exactly transformers' tokens.")
    ] = False,
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT", help="The file to write.")] = None,
    entry: Annotated[str | None, Option(metavar="NAME", help="The entry to call, if there are several.")] = None,
    artifact: ArtifactName = None,
    threads: Threads = None,
    device: Device = None,
    sample_rate: flags.SampleRate = None,
    text_column: flags.TextColumn = None,
    file_column: Annotated[str | None, Option(metavar="NAME", help="The column of image or audio files.")] = None,
    answer_column: Annotated[str | None, Option(metavar="NAME", help='The new column. Default: "answer".')] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help='Answer --input on this Ray cluster. "local" starts one.')
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace an existing output.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Print a bundle's answer to each INPUT, answer a whole table or folder, or run it on --samples.

    A language model's text is printed as it is generated.
    A vision-language model takes questions about each --image, or images with a --prompt.
    A reranker takes a query and then passages, and a model that answers takes a question and then contexts.

    With INPUT, OUT is subtitles (.srt, .vtt), or the image with its boxes or masks (.png, .jpg, .webp).
    For several inputs, {name} in OUT stands for each one's name.

    With --input, OUT is a .parquet, .jsonl or .csv of the input's columns, "answer" and "error".
    A run that was stopped goes on where it was when the same command is given again.

    With --samples, OUT is an .npz, keyed by output name for one sample, and by "N/NAME", from 0, for several.
    A streaming entry carries its state from each sample to the next. An encoder-decoder model generates "tokens".
    """
    from modelport.build.core.request import SampleFiles
    from modelport.runtime.bundle.open import open_bundle
    from modelport.runtime.model.choice import artifact_for
    from modelport.runtime.model.load import load, open_predictor

    if [bool(given), table is not None, samples is not None].count(True) != 1:
        raise InputError('Give either inputs, as in: run BUNDLE "a sentence", or --input TABLE, or --samples PATH.')
    if table is None and (ray is not None or file_column or answer_column):
        raise InputError("--ray, --file-column and --answer-column are for --input. Drop them.")
    if image and (not given or output):
        raise InputError('--image goes with a question to print the answer to, as in: run BUNDLE --image a.jpg "Who?"')
    if samples is None and (entry or sample_rate):
        raise InputError("--entry and --sample-rate are for --samples. Drop them.")
    if device is not None:
        artifact = artifact_for(open_bundle(bundle), artifact, device)
    asked: dict[str, Any] = {
        "candidate_labels": labels or None,
        "top_k": top_k,
        "threshold": threshold,
        "iou": iou,
        "max_new_tokens": max_new_tokens,
        "seed": seed,
    }
    asked |= {"temperature": temperature, "language": language, "prompt": prompt}
    asked["timestamps"] = "word" if word_timestamps else timestamps or None
    asked["vad_filter"] = False if no_vad_filter else None
    options = {name: value for name, value in asked.items() if value is not None}
    if samples is not None:
        if options or chat:
            raise InputError(
                "--labels and --top-k, like the flags for generation, are for inputs, and not for --samples. Drop them."
            )
        files = SampleFiles(samples, sample_rate, tuple(text_column or ()))
        _run_samples(bundle, files, output, entry, artifact, threads, force, as_json)
        return
    if table is not None:
        from modelport.batch.inference.job import InferenceJob

        if output is None:
            raise InputError("--input needs a table to write. Add one, as in: -o answers.parquet")
        columns = tuple(text_column or ()), file_column, answer_column or "answer"
        _run_table(InferenceJob(bundle, table, output, options, chat, *columns, artifact, threads, force), ray, as_json)
        return
    if text_column:
        raise InputError("--text-column is for --input and --samples. Drop it.")
    if output and (as_json or chat):
        raise InputError("--json and --chat print answers, and --output writes files. Drop one, or use --input.")
    from modelport.cli.answer_files import write_answers
    from modelport.cli.answers import print_answers
    from modelport.cli.inputs import with_stdin

    with plain_warnings():
        model = load(bundle, artifact, threads)
    if output:
        write_answers(open_predictor(model), list(with_stdin(given or ())), options, output, force)
    else:
        print_answers(model, given or (), options, as_json, chat, image or ())


def _run_table(job: "InferenceJob", ray: str | None, as_json: bool) -> None:
    from modelport.batch.inference.job import Executor, answer_here, run_job
    from modelport.batch.inference.on_ray import answer_on_ray

    execute: Executor = answer_here if ray is None else functools.partial(answer_on_ray, ray)
    with plain_warnings(), progress() as show:
        outcome = run_job(job, execute, show)
    if as_json:
        print_json(dataclasses.asdict(outcome))
    else:
        say(f"Answered {outcome.rows - outcome.failed:,} of {outcome.rows:,} rows, in {outcome.output}.")
    if outcome.failed:
        print_error(f'{outcome.failed:,} row(s) have an error under "{job.error_column}", first {outcome.first_error}')
        raise Exit(1)


def _run_samples(
    bundle: Path,
    files: "SampleFiles",
    output: Path | None,
    entry: str | None,
    artifact: str | None,
    threads: int | None,
    force: bool,
    as_json: bool,
) -> None:
    import json

    from modelport.build.examine.inputs import main_entry, open_encoder, read_inputs
    from modelport.build.system.staging import already_exists, staged_file
    from modelport.runtime.core.tensors import dtype_name, npz_writer
    from modelport.runtime.generation.rules import ENCODER, TOKENS, is_encoder_decoder
    from modelport.runtime.model.load import load

    if output and output.suffix.lower() not in ("", ".npz"):
        raise InputError(
            f"--output writes NumPy's .npz, and not {output.suffix}. "
            f"Name it {output.with_suffix('.npz')}, or use --json for text."
        )
    if output and output.exists() and not force:
        raise already_exists(output)
    with plain_warnings():
        model = load(bundle, artifact, threads)
    opened = model._bundle
    generates = entry is None and is_encoder_decoder(opened.manifest.entries, opened.manifest.constants)
    name = ENCODER if generates else main_entry(opened, entry)
    encoder = open_encoder(opened, files)
    calls = read_inputs(opened, name, files, encoder)
    first = list(itertools.islice(calls, 2))
    labels = json.loads(model.assets["labels.json"].read_text("utf-8")) if "labels.json" in model.assets else []
    results, streams = [], dict[int | None, Any]()
    with contextlib.ExitStack() as stack:
        save = stack.enter_context(npz_writer(stack.enter_context(staged_file(output)))) if output else None
        for number, (sample, inputs) in enumerate(itertools.chain(first, calls)):
            if generates:
                outputs = {TOKENS: model.generate(stream=False, **inputs)}
            elif opened.manifest.entries[name].state:
                streams = {sample.group: streams.get(sample.group) or model.stream(name)}
                outputs = streams[sample.group](**inputs)
            else:
                outputs = model.entry(name)(**inputs)
            text = encoder.decode(outputs[TOKENS][0].tolist()) if generates else _transcript(outputs, encoder)
            if save:
                save({f"{number}/{key}" if first[1:] else key: array for key, array in outputs.items()})
            if as_json:
                shown = {
                    k: {"shape": list(a.shape), "dtype": dtype_name(a)} if save else _as_lists(a)
                    for k, a in outputs.items()
                }
                results.append({"sample": sample.name, "outputs": shown} | ({} if text is None else {"text": text}))
            else:
                described = "; ".join(_describe(key, array, labels) for key, array in outputs.items())
                say(f"{sample.name}: {described}" + ("" if text is None else f" ({text})"))
    if as_json:
        print_json(results)


def _transcript(outputs: dict[str, Any], encoder: Any) -> str | None:
    scores = outputs.get("logits")
    return encoder.transcribe(scores[0].argmax(-1)) if scores is not None and scores.ndim == 3 else None


def _as_lists(array: Any) -> Any:
    """JSON has no NaN or infinity, which become null, and no complex numbers, which become pairs."""
    import numpy as np

    array = np.stack((array.real, array.imag), -1) if array.dtype.kind == "c" else array
    return (array if array.dtype.kind == "U" else np.ma.masked_invalid(array)).tolist()


def _describe(name: str, array: Any, labels: list[str]) -> str:
    text = f"{name}{list(array.shape)}"
    if array.size <= 8:
        style = "" if array.dtype.kind == "U" else ".4g"
        text += f" = {', '.join(format(value, style) for value in array.ravel().tolist())}"
    if name == "logits" and array.ndim == 2 and array.shape[1] == len(labels):
        text += f" ({' | '.join(labels[index] for index in array.argmax(1))})"
    return text
