"""The models that the benchmarks use, and their samples."""

import contextlib
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import modelport  # noqa: F401 - switches telemetry off
from modelport.build.core.request import SampleFiles
from modelport.build.encoders.processor import ProcessorEncoder, load_processor
from modelport.build.reference.roles import assign_roles
from modelport.build.samples import gather
from modelport.runtime.core.tensors import Case, write_case

EXAMPLE = Path(__file__).parents[1] / "examples" / "spectrogram_classifier.py"


@dataclass(frozen=True)
class Subject:
    """`data` is a path under the data folder. `task` is the name that the peers have for the model's kind."""

    name: str
    hub: str | None
    data: str | None
    task: str | None
    entry: str | None = None


FIVE = (
    Subject(
        "distilbert",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sst2/dev.tsv",
        "text-classification",
    ),
    Subject("minilm", "sentence-transformers/all-MiniLM-L6-v2", "sst2/dev.tsv", "feature-extraction"),
    Subject("resnet-50", "microsoft/resnet-50", "images", "image-classification"),
    Subject("wav2vec2", "facebook/wav2vec2-base-960h", "speech", "automatic-speech-recognition"),
    Subject("whisper-encoder", "openai/whisper-tiny", "speech", "automatic-speech-recognition", "encoder"),
)
SPECTROGRAM = Subject("spectrogram", None, None, None)
# Never used to tune modelport.
UNSEEN = (
    Subject("e5-small", "intfloat/e5-small-v2", "sst2/dev.tsv", "feature-extraction"),
    Subject("dinov2-small", "facebook/dinov2-small", "images", "feature-extraction"),
    Subject("vit-base", "google/vit-base-patch16-224", "images", "image-classification"),
    Subject("bert-ner", "dslim/bert-base-NER", "sst2/dev.tsv", "token-classification"),
    Subject("whisper-base-encoder", "openai/whisper-base", "speech", "automatic-speech-recognition", "encoder"),
)
ALL = {subject.name: subject for subject in (*FIVE, SPECTROGRAM, *UNSEEN)}


def example_module():
    sys.path.insert(0, str(EXAMPLE.parent))
    import spectrogram_classifier

    return spectrogram_classifier


def load_eager(subject):
    if subject.hub is None:
        return example_module().get_model()
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(subject.hub)
    model = getattr(transformers, config.architectures[0]).from_pretrained(subject.hub).eval()
    return model.get_encoder() if subject.entry else model


def split_samples(subject, data, folder):
    """The path that modelport is given, and the inputs for peers to calibrate on and for judging everyone.

    No tool sees the judging inputs. The ten speech clips are too few to set any aside, so there they are the clips
    that modelport itself holds out.
    """
    if subject.hub is None:
        clips = [{"audio": sample["audio"].numpy()} for sample in example_module().get_samples(600)]
        # One second each: neither stock exporter can leave this model's length dynamic.
        return None, *([clip for clip in part if clip["audio"].size == 16000] for part in (clips[:200], clips[200:]))
    source, given = data / subject.data, folder / "given"
    encoder = ProcessorEncoder(load_processor(subject.hub))
    samples = gather.from_files(SampleFiles(source), encoder.sample_rate)
    if len(samples) < 100:
        roles = assign_roles([1000] * len(samples))
        given, calibration, judging = source, (*roles.calibration, *roles.search), roles.holdout
    elif source.is_file():
        header, *rows = source.read_text().splitlines()
        given = given.with_suffix(source.suffix)
        given.write_text("\n".join([header, *rows[::2]]))
        calibration, judging = range(0, 256, 2), range(1, len(samples), 2)
    else:
        judging = range(0, len(samples), 3)
        kept = [index for index in range(len(samples)) if index not in judging]
        header, *rows = (source / "metadata.csv").read_text().splitlines()
        names = {samples[index].name for index in kept}
        given.mkdir(exist_ok=True)
        (given / "metadata.csv").write_text("\n".join([header, *(row for row in rows if row.split(",")[0] in names)]))
        for name in names:
            shutil.copyfile(source / name, given / name)
        calibration = kept[::2]
    import inspect

    parameters = list(inspect.signature(load_eager(subject).forward).parameters)
    return given, *([encoder.encode(samples[n], parameters, None) for n in part] for part in (calibration, judging))


def write_cases(subject, data, folder):
    """Writes `calibration/` and `judging/`, the latter with eager PyTorch's outputs. Returns modelport's samples."""
    import torch

    record = folder / "given.txt"
    with contextlib.suppress(FileNotFoundError):
        return record.read_text() or None
    given, calibration, judging = split_samples(subject, data, folder)
    model = load_eager(subject)
    for name, calls in (("calibration", calibration), ("judging", judging)):
        (folder / name).mkdir(exist_ok=True)
        for number, inputs in enumerate(calls):
            with torch.no_grad():
                outputs = model(**{k: torch.from_numpy(v) for k, v in inputs.items()}) if name == "judging" else {}
            write_case(folder / name / f"{number:04}.npz", Case(inputs, {k: np.asarray(v) for k, v in outputs.items()}))
    record.write_text(str(given or ""))
    return given
