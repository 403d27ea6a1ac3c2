"""Answer calls to one Paddle-Lite model. This is a script for Paddle-Lite's own interpreter, Python 3.10 or older.

A message is its length in 8 bytes, and then an .npz file. The first answer is empty, and says that the model is open.
"""

import io
import os
import sys
from pathlib import Path
from typing import IO, Any

import numpy as np


def send(stream: IO[bytes], arrays: list[Any]) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, *arrays)
    stream.write(buffer.tell().to_bytes(8, "little") + buffer.getvalue())
    stream.flush()


def receive(stream: IO[bytes]) -> list[Any] | None:
    """The next message, or None once the other side has gone."""
    size = int.from_bytes(stream.read(8), "little")
    data = stream.read(size)
    if not size or len(data) < size:
        return None
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return [arrays[f"arr_{index}"] for index in range(len(arrays.files))]


def serve(folder: Path, names: list[str]) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Paddle-Lite prints as it loads.
    if int(np.__version__.partition(".")[0]) > 1:
        sys.exit("Paddle-Lite gives garbage with NumPy 2. Install numpy==1.26.4 beside it.")
    from paddlelite import lite

    if (folder / "model.nb").exists():
        config = lite.MobileConfig()
        config.set_model_from_file(str(folder / "model.nb"))
    else:
        config = lite.CxxConfig()
        config.set_model_file(str(folder / "model"))
        config.set_param_file(str(folder / "params"))
        targets = (lite.TargetType.X86, lite.TargetType.Host)
        kinds = (lite.PrecisionType.FP32, lite.PrecisionType.INT64)
        config.set_valid_places([lite.Place(target, kind) for target in targets for kind in kinds])
    predictor = lite.create_paddle_predictor(config)
    send(answers, [])
    while (arrays := receive(sys.stdin.buffer)) is not None:
        for index, name in enumerate(predictor.get_input_names()):
            predictor.get_input(index).from_numpy(arrays[names.index(name)])
        predictor.run()
        send(answers, [predictor.get_output(index).numpy() for index in range(len(predictor.get_output_names()))])


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2:])
