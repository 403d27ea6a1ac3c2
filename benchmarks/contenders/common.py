"""Shared by the scripts in this folder, which run in the peers' environments and so cannot import modelport."""

import contextlib
import json
import sys
import traceback
from pathlib import Path

import numpy as np


def read_inputs(path):
    with np.load(path) as data:
        return {key[3:]: data[key] for key in data.files if key.startswith("in/")}


def feed(inputs, names):
    """A peer's graph may leave an input out, or ask for one that the source does without."""
    like = next(iter(inputs.values())).shape[:2]
    return {name: inputs.get(name, np.full(like, int("mask" in name), np.int64)) for name in names}


class Builder:
    """Started as `script.py SUBJECT_JSON FOLDER OUT`. Records each variant's file, or its failure, in variants.json."""

    def __init__(self):
        self.subject, self.folder, self.out = json.loads(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])
        self.plain = self.folder / "stock" / "plain.onnx"
        self.variants = {}
        self.out.mkdir(parents=True, exist_ok=True)

    def calibration(self, names=None):
        calls = map(read_inputs, sorted((self.folder / "calibration").iterdir()))
        return [feed(inputs, names or inputs) for inputs in calls]

    @contextlib.contextmanager
    def variant(self, name):
        """Yields a function to call with the file that was built."""
        try:
            yield lambda path: self.variants.update({name: {"path": str(path)}})
        except Exception as error:
            traceback.print_exc()
            self.variants[name] = {
                "failed": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"
            }

    def finish(self):
        (self.out / "variants.json").write_text(json.dumps(self.variants, indent=2))
