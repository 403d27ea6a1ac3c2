"""The arguments and flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Source = Annotated[
    str,
    Argument(
        metavar="SOURCE",
        help="model.py[:function], hf:ORG/NAME, a Hugging Face, SavedModel or Paddle folder, or a saved model's file.",
    ),
]
Samples = Annotated[Path | None, Option(help="A file or folder of arrays, audio, images or text.")]
SampleRate = Annotated[int | None, Option(metavar="HZ", help="Resample audio to this rate.")]
TextColumn = Annotated[list[str] | None, Option(metavar="NAME", help="The column of text; twice for pairs.")]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The column of labels.")]
Entries = Annotated[list[str] | None, Option(metavar="NAME", help="A submodule, method or signature. Repeatable.")]
Dynamic = Annotated[list[str] | None, Option(metavar="NAME:AXIS[=MIN..MAX]", help="Make an axis dynamic, or bound it.")]
Target = Annotated[
    str | None, Option(metavar="arm64|x86-avx2|web", help="Verify on this platform, in an emulator or a browser.")
]
Python = Annotated[str | None, Option(metavar="PATH", help="Run the workers under this interpreter.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show the workers' output and tracebacks.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else, on stdout.")]
