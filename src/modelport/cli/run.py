"""`modelport run`."""

import contextlib
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from modelport.cli import flags
from modelport.cli.output import print_json
from modelport.runtime.cli.flags import ArtifactName, BundlePath, Threads
from modelport.runtime.cli.output import plain_warnings, say
from modelport.runtime.core.errors import InputError

if TYPE_CHECKING:
    from modelport.build.core.request import SampleFiles


def run(
    bundle: BundlePath,
    given: Annotated[
        list[str] | None, Argument(metavar="[INPUT]...", help='Texts, or files of images or audio. "-" reads lines.')
    ] = None,
    samples: flags.Samples = None,
    labels: Annotated[
        str | None, Option(metavar="A,B", help="For a model of entailment: labels to choose from.")
    ] = None,
    top_k: Annotated[int | None, Option(metavar="N", min=1, help="How many labels or answers to print.")] = None,
    max_new_tokens: Annotated[int | None, Option(metavar="N", min=1, help="The most tokens to generate.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="Sample at this temperature. 0 is greedy.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="For sampling.")] = None,
    chat: Annotated[
        bool, Option("--chat", help="Answer each input as a user's message, by the chat template.")
    ] = False,
    language: Annotated[
        str | None, Option(metavar="CODE", help="The language that is spoken. Default: detect it.")
    ] = None,
    timestamps: Annotated[bool, Option("--timestamps", help="Print when each part of a transcript is spoken.")] = False,
    output: Annotated[Path | None, Option("--output", "-o", metavar="OUT.npz", help="Save the outputs.")] = None,
    entry: Annotated[str | None, Option(metavar="NAME", help="The entry to call, if there are several.")] = None,
    artifact: ArtifactName = None,
    threads: Threads = None,
    sample_rate: flags.SampleRate = None,
    text_column: flags.TextColumn = None,
    force: Annotated[bool, Option("--force", help="Replace an existing output.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Print a bundle's answer to each INPUT, or run it on --samples.

    A language model's text is printed as it is generated.
    A reranker takes a query and then passages, and a model that answers takes a question and then contexts.

    For one sample, OUT.npz is keyed by output name; for several, by "N/NAME", counting from 0.
    A streaming entry carries its state from each sample to the next. An encoder-decoder model generates "tokens".
    """
    from modelport.build.core.request import SampleFiles
    from modelport.runtime.model.load import load

    if bool(given) == (samples is not None):
        raise InputError('Give either inputs, as in: run BUNDLE "a sentence", or --samples PATH.')
    asked: dict[str, Any] = {
        "candidate_labels": labels or None,
        "top_k": top_k,
        "max_new_tokens": max_new_tokens,
        "seed": seed,
    }
    asked |= {"temperature": temperature, "language": language, "timestamps": timestamps or None}
    options = {name: value for name, value in asked.items() if value is not None}
    if samples is not None:
        if options or chat:
            raise InputError(
                "--labels and --top-k, like the flags for generation, are for inputs, and not for --samples. Drop them."
            )
        files = SampleFiles(samples, sample_rate, tuple(text_column or ()))
        _run_samples(bundle, files, output, entry, artifact, threads, force, as_json)
        return
    if output or entry or sample_rate or text_column:
        raise InputError("--output, --entry, --sample-rate and --text-column are for --samples. Drop them.")
    from modelport.cli.answers import print_answers

    with plain_warnings():
        model = load(bundle, artifact, threads)
    print_answers(model, given or (), options, as_json, chat)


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
    from modelport.build.system.staging import staged_file
    from modelport.runtime.core.tensors import dtype_name, npz_writer
    from modelport.runtime.generation.rules import ENCODER, TOKENS, is_encoder_decoder
    from modelport.runtime.model.load import load

    if output and output.suffix.lower() not in ("", ".npz"):
        raise InputError(
            f"--output writes NumPy's .npz, and not {output.suffix}. "
            f"Name it {output.with_suffix('.npz')}, or use --json for text."
        )
    if output and output.exists() and not force:
        raise InputError(f"{output} already exists. Add --force to replace it, or choose another output.")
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
