import contextlib
import dataclasses
import random

import pytest

from modelport import InputError
from modelport.batch.inputs import files_read, fingerprint
from modelport.batch.jobs import read_jobs

JOBS = """
defaults: {budget: 5, params: {width: 8}}
jobs:
  - &first
    source: model.py
    output: out/007
    to: [onnx, openvino]
    rtol: 1e-3
    params: {checkpoint: best.pt, sizes: [1, 2], day: 2026-01-02, id: 007, causal: no}
  - <<: *first
    name: 007
    output: out/other
    objective: size
  - {source: "hf:org/name", output: out/third, max-drop: 0.01}
"""


def read(folder, text, encoding="utf-8"):
    (folder / "jobs.yaml").write_text(text, encoding)
    return read_jobs(folder / "jobs.yaml")


def test_jobs_take_defaults_anchors_and_their_spelling(tmp_path):
    first, second, third = read(tmp_path, JOBS)
    assert [(job.name, job.objective) for job in (first, second, third)] == [
        ("out/007", None),
        ("007", "size"),
        ("out/third", "latency"),
    ]
    assert first.params == {
        "width": 8,
        "checkpoint": "best.pt",
        "sizes": [1, 2],
        "day": "2026-01-02",
        "id": "007",
        "causal": False,
    }
    assert (second.options, third.options) == ({"budget": 5, "rtol": 1e-3}, {"budget": 5, "max_drop": 0.01})


def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path):
    saved = JOBS.replace("source", "Source").replace("jobs:", "JOBS:").replace("\n", "\r\n\r\n")
    assert read(tmp_path, saved, "utf-16") == read(tmp_path, JOBS)


BOMB = "x_0: &a0 [1, 1]\n" + "".join(f"x_{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "lists no jobs"),
        ("jobs:\n\t- source: a", r":2 is not valid YAML.*not tabs"),
        ("jobs:\n- source: a", ":2: this job has no output"),
        ("jobs:\n- source: a\n  output: b\n  sample: c", ':4: "sample" .* mean "samples"'),
        ("jobs:\n- source: a\n  output: b\n  source: c", ':4: "source" is given twice'),
        ("jobs:\n- {source: a, output: b, budget: soon}", "budget: Input should be a valid number"),
        ("jobs:\n- {source: a, output: b}\n- {source: c, output: ./b/}", "both write"),
        ("jobs:\n- {source: a, output: b}\n- {source: c, output: b/c}", "is inside the output"),
        ("jobs:\n- {source: !!python/object/apply:os.getcwd [], output: b}", "is not read"),
        ("jobs: &a [*a]", "inside its own anchor"),
        ("[" * 5000, "32 levels"),
        (BOMB, "1,000,000 values"),
        ("#" * (5 << 20), "4 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_with_its_line(text, words, tmp_path):
    with pytest.raises(InputError, match=words):
        read(tmp_path, text)


def test_seeded_damage_gives_jobs_or_our_own_error(tmp_path):
    draw = random.Random(0)
    pieces = [
        *"[]{}:,-&*!|>'\"#%@\t\n \0\x85\ufffe~",
        "<<: ",
        "!!int ",
        "!!set ",
        "!!binary ",
        "? ",
        '"\\ud800"',
        "---\n",
        "0x_",
        ".inf",
    ]
    for _ in range(1200):
        text = JOBS
        for _ in range(draw.randint(1, 3)):
            start = draw.randrange(len(text))
            text = text[:start] + draw.choice(pieces) + text[start + draw.choice((0, 0, 1, 5, 30)) :]
        with contextlib.suppress(InputError):
            assert all(job.source and job.output and fingerprint(job, []) for job in read(tmp_path, text))


def test_a_job_reads_its_imports_and_the_paths_in_its_params(tmp_path):
    contents = {
        "model.py": "import layers, os",
        "layers.py": "from pack.deep import x",
        "pack/deep.py": "",
        "best.pt": "1",
    }
    for name, content in (contents | {"unrelated.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    job = read(tmp_path, JOBS)[0]
    job = dataclasses.replace(job, params=job.params | {"folder": ".", "suffix": ""})
    assert files_read(job) == sorted(tmp_path / name for name in contents)
    before = fingerprint(job, files_read(job))
    (tmp_path / "best.pt").write_text("22")
    assert fingerprint(job, files_read(job)) != before
