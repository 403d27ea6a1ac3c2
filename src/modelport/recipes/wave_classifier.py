"""A waveform classifier as four TorchScript files: traced and scripted, each in fp32 and int8."""

from collections.abc import Sequence
from pathlib import Path

from modelport.build.samples.text_files import read_text
from modelport.recipes.flags import Parser
from modelport.recipes.outputs import MODEL_FILES, check_writable, deliver, exported
from modelport.runtime.core.errors import InputError

_RATE = 16000
_FILES = {
    "trace_model.zip": "ts-trace-fp32",
    "trace_quant_model.zip": "ts-trace-int8",
    "script_model.zip": "ts-script-fp32",
    "script_quant_model.zip": "ts-script-int8",
}


def main(arguments: Sequence[str]) -> None:
    parser = Parser("wave-classifier", __doc__)
    parser.add_argument("--model-class", required=True, metavar="MODULE:CLASS", help="a class with from_pretrained")
    parser.add_argument("--vocabulary_dir", type=Path, default=Path("vocabulary"), help="holds labels.txt")
    parser.add_argument("--model_dir", default="best", help="what from_pretrained is given")
    parser.add_argument("--serialization_dir", type=Path, default=Path("serialization_dir"), help="where to write")
    flags = parser.parse_args(arguments)
    if not all(flags.model_class.rpartition(":")):
        raise InputError(f"--model-class {flags.model_class}: write module:Class, as in my_models:WaveClassifier.")
    params = {
        "model_class": flags.model_class,
        "model_dir": flags.model_dir,
        "num_labels": count_labels(flags.vocabulary_dir),
        "folder": str(Path.cwd()),
    }
    check_writable([flags.serialization_dir / name for name in _FILES])
    options = {"to": "ts-trace,ts-script", "precision": "fp32,int8", "params": params, "sample_rate": _RATE}
    options |= {"synthetic": not flags.samples, "keep_parameters": True}
    with exported(MODEL_FILES / "wave_model.py", flags.samples, flags, **options) as done:
        deliver([done.output(flags.serialization_dir / name, candidate) for name, candidate in _FILES.items()], flags)


def count_labels(folder: Path) -> int:
    """The size of the namespace `labels`. A padded namespace has one token more than its file lists."""
    tokens, unpadded = (_read_lines(folder, name) for name in ("labels.txt", "non_padded_namespaces.txt"))
    if not tokens:
        raise InputError(f"{folder / 'labels.txt'} lists no label. Write one on each line.")
    if len(set(tokens)) < len(tokens):
        twice = next(token for token in tokens if tokens.count(token) > 1)
        raise InputError(
            f'{folder / "labels.txt"} lists "{twice}" twice, so the number of labels is unclear. Drop one.'
        )
    patterns = [pattern.strip() for pattern in unpadded]
    return len(tokens) + (not any("labels".endswith(p[1:]) if p[0] == "*" else p == "labels" for p in patterns))


def _read_lines(folder: Path, name: str) -> list[str]:
    found = sorted((path for path in folder.glob("*") if path.name.lower() == name), key=lambda path: path.name != name)
    if not found:
        raise InputError(f"{folder / name} does not exist. Give --vocabulary_dir the folder that training wrote.")
    return [line for line in read_text(found[0]).replace("\r\n", "\n").replace("\r", "\n").split("\n") if line.strip()]
