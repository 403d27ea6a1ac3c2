"""Whole files, read by a process that may take little more memory than it has."""

import subprocess
import sys

import numpy as np
import soundfile
from PIL import Image

READ_WITH_LITTLE_MEMORY = """
import resource, sys
from pathlib import Path
import av, chardet, psutil, PIL.Image
from modelport.build.samples.read import InputError, read_samples

PIL.Image.init()
for path in sorted(Path(sys.argv[1]).iterdir()):
    limit = psutil.Process().memory_info().vms + (48 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
    try:
        read_samples(path)[0]
    except InputError as error:
        print(error)
"""


def test_a_whole_file_that_does_not_fit_in_memory_is_not_called_damaged(tmp_path):
    image = Image.new("RGB", (3000, 3000))
    image.save(tmp_path / "a.jpg", progressive=True)
    image.save(tmp_path / "b.webp", method=0)
    np.savez_compressed(tmp_path / "c.npz", x=np.zeros(8_000_000))
    soundfile.write(tmp_path / "d.flac", np.zeros(8_000_000, np.int16), 8000)
    (tmp_path / "e.txt").write_text("ok\n" * 1_000_000)
    command = [sys.executable, "-c", READ_WITH_LITTLE_MEMORY, tmp_path]
    said = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    causes = [line.partition(" that is free")[0] for line in said.splitlines()]
    assert causes == [f"{path} does not fit in the memory" for path in sorted(tmp_path.iterdir())]
