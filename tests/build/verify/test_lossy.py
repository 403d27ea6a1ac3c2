"""Lossy artifacts of small ONNX models, from the samples to the answers of a loaded bundle."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper

import modelport
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import Stretch
from modelport.build.verify.lossy import LossyChecks, check_lossy
from modelport.build.verify.tally import Fidelity
from modelport.runtime.bundle.golden import compare
from modelport.runtime.bundle.manifest import ArtifactRecord, Golden
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.row_mixing import IndependentRows, mixes_rows
from modelport.runtime.core.rows import SKIP_PADDING, RowSplit, one_row_at_a_time
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.core.tensors import Case, write_case
from tests.tiny_onnx import graph_model, weight

RANDOM = np.random.default_rng(0)
CENTRES = RANDOM.standard_normal((3, 640)).astype(np.float32)


def points(classes):
    return CENTRES[list(classes)] + RANDOM.standard_normal((len(classes), 640), np.float32) / 2


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """The nearest of three centres, by way of two large products that undo each other."""
    turn = np.linalg.qr(weight(640, 640))[0].astype(np.float32)
    nodes = [helper.make_node("MatMul", ["x", "turn"], ["a"]), helper.make_node("MatMul", ["a", "back"], ["b"])]
    nodes.append(helper.make_node("MatMul", ["b", "head"], ["logits"]))
    weights = {"turn": turn, "back": turn.T.copy(), "head": CENTRES.T / 80}
    path = tmp_path_factory.mktemp("classifier") / "classifier.onnx"
    onnx.save(graph_model(nodes, {"x": ["batch", 640]}, weights, ("logits",)), path)
    return path


def in_int8(source, samples, folder, **options):
    report = modelport.export(source, samples, folder / "out", precision="int8", budget=20, **options)
    return report, next(each for each in report.candidates if each.name == report.chosen)


def test_the_report_names_sample_files_and_the_bundle_does_not(classifier, tmp_path):
    (tmp_path / "samples").mkdir()
    for number, point in enumerate(points([0, 1, 2] * 50)):
        np.save(tmp_path / f"samples/confidential-{number}.npy", point[None])
    _, chosen = in_int8(classifier, tmp_path / "samples", tmp_path)
    assert "confidential" in chosen.fidelity[0].worst[0].name
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert not [path for path in files if b"confidential" in path.read_bytes()]


def test_a_wild_row_leaves_the_other_rows_of_its_batch_alone(classifier, tmp_path):
    report, chosen = in_int8(classifier, list(points([0, 1, 2] * 50)[:, None]), tmp_path)
    assert chosen.status == "verified" and any("one row at a time" in each for each in report.warnings)
    assert [each.name.split()[0] for each in chosen.fidelity[0].worst] == ["sample"] * 3
    assert chosen.fidelity[0].worst[0].name in (tmp_path / "out/report.html").read_text()
    model, batch = modelport.load(tmp_path / "out"), points([0, 1, 2] * 3)
    calm = model(x=batch)["logits"]
    for wild in (9999, np.inf, np.nan):
        batch[0, 0] = wild
        np.testing.assert_array_equal(model(x=batch)["logits"][1:], calm[1:])
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["format_version"] == 2  # A reader of format 1 would run the rows together.
    assert all(0 < golden["noise"]["logits"] < 0.1 for golden in manifest["artifacts"][0]["golden"])


@pytest.mark.parametrize(
    ("samples", "options", "reason"),
    [
        (points([1] * 150), {}, "only class 1"),
        (
            np.repeat(points([0, 1, 2]), 50, 0) * RANDOM.uniform(0.99, 1.01, (150, 640)),
            {},
            "147 of the samples are cop",
        ),
        (points([0, 1, 2] * 50), {"max_drop": 0.01}, "show only that accuracy drops by at most 5.0%"),
    ],
    ids=["one class", "near-copies", "a wide interval"],
)
def test_samples_that_cannot_show_an_artifact_sound_leave_it_unjudged(classifier, tmp_path, samples, options, reason):
    labelled = [{"x": x[None].astype(np.float32), "label": int((CENTRES @ x).argmax())} for x in samples]
    _, chosen = in_int8(classifier, labelled, tmp_path, **options)
    assert chosen.status == "unjudged" and reason in chosen.reason


def test_ranges_from_samples_that_lack_a_class_are_not_trusted(tmp_path):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"]),
        helper.make_node("ReduceMean", ["a", "axes"], ["logits"], keepdims=0),
    ]
    weights = {"w": np.eye(4, dtype=np.float32)[:, :, None, None], "axes": np.array([2, 3])}
    onnx.save(graph_model(nodes, {"x": ["batch", 4, 6, 6]}, weights, ("logits",)), tmp_path / "model.onnx")
    images = RANDOM.standard_normal((150, 1, 4, 6, 6), np.float32)
    images[np.arange(150), 0, np.arange(150) % 3] += 3
    _, chosen = in_int8(tmp_path / "model.onnx", list(images), tmp_path, scores=["logits"])
    assert chosen.status == "unjudged" and "and lack 3" in chosen.reason


@pytest.mark.parametrize(
    ("artifact", "shortfall", "caution"),
    [
        (lambda x: x * np.float32(1.01), None, None),
        (lambda x: x.clip(-1, 1), "twice", None),
        (lambda x: np.round(x * 6) / 6, "quiet", None),
        (lambda x: np.round(x * 60) / 60, None, "faint"),
    ],
)
def test_louder_and_quieter_inputs_are_judged_too(tmp_path, artifact, shortfall, caution):
    def written(name, gain):
        paths = tuple(tmp_path / f"{name}-{number}.npz" for number in range(60 if gain == 1 else 4))
        for path in paths:
            wave = (
                gain * np.sin(np.arange(64, dtype=np.float32) * RANDOM.uniform(0.2, 0.4) + RANDOM.uniform(0, 6))[None]
            )
            write_case(path, Case({"x": wave}, {"y": wave}))
        return paths

    holdout = tuple(Probe(path, path.name, "sample") for path in written("sample", 1))
    stretches = [
        Stretch(name, written(name, gain), gain < 0.1)
        for name, gain in {"twice": 2, "quiet": 0.125, "faint": 0.02}.items()
    ]
    (tmp_path / "kept").mkdir()
    found = check_lossy(
        lambda inputs: {"y": artifact(inputs["x"])},
        LossyChecks(holdout, (), tuple(stretches), {}),
        Gate(),
        tmp_path / "kept",
    )
    assert len(found.shortfalls) == bool(shortfall) and all(
        f"on {shortfall};" in each.text for each in found.shortfalls
    )
    assert shortfall or (len(found.cautions) == bool(caution) and all(caution in each for each in found.cautions))


@pytest.mark.parametrize(
    ("artifact", "mixes"),
    [
        (lambda x: np.round(x / np.abs(x).max(1, keepdims=True) * 127), False),
        (lambda x: np.round(x / np.abs(x).max() * 127) * np.abs(x).max(), True),
        (lambda x: x + 0 * x.sum(), True),  # Only an infinity shows this one.
    ],
)
def test_rows_that_affect_each_other_are_found(tmp_path, artifact, mixes):
    write_case(tmp_path / "rows.npz", Case({"x": points([0, 1])}))
    with np.errstate(all="ignore"):
        rows = IndependentRows(tmp_path / "rows.npz", {"x": 0}, {"y": 0})
        assert mixes_rows(lambda inputs: {"y": artifact(inputs["x"])}, rows) == mixes


def test_a_row_that_runs_alone_loses_its_padding_and_gets_its_length_back():
    tokens = ("batch", "tokens")
    inputs = (TensorSpec("ids", "int64", tokens), TensorSpec("mask", "int64", tokens))
    outputs = (TensorSpec("start", "float32", tokens), TensorSpec("length", "int64", ("batch",)))
    signature = Signature(inputs, outputs, {"batch": Axis(), "tokens": Axis()})
    run = one_row_at_a_time(
        lambda row: [row["ids"] - 9.0, np.array([row["ids"].size])], signature, RowSplit("batch", "mask")
    )
    batch = {"ids": np.array([[1, 2, 3], [5, 4, 0], [0, 0, 7]]), "mask": np.array([[1, 1, 1], [1, 1, 0], [0, 0, 1]])}
    np.testing.assert_array_equal(run(batch)[0], batch["ids"] - 9)
    start, length = run(batch | {SKIP_PADDING: np.array(True)})
    assert length.tolist() == [3, 2, 3]
    assert start.tolist() == [[-8, -7, -6], [-4, -5, -5], [-9, -9, -2]]


@pytest.mark.parametrize(
    ("precision", "noise", "error", "replays"),
    [
        ("int8", {"y": 0.12}, 0.15, True),  # Under 20 dB, but no worse than it was against its source.
        ("int8", {"y": 0.002}, 0.05, False),  # Over 20 dB, but far worse than it was.
        ("int8", {}, 0.05, True),
        ("int8", {}, 0.15, False),
        ("fp32", {"y": 0.01}, 0.005, True),
        ("fp32", {"y": 0.01}, 0.05, False),
        ("fp32", {}, 0.005, False),
    ],
)
def test_golden_vectors_allow_for_the_error_that_was_measured(precision, noise, error, replays):
    expected, moved = np.random.default_rng(0).standard_normal((2, 1, 500), np.float32)
    record = ArtifactRecord("a", "onnx", precision, "onnxruntime", "verified", {}, {}, (), ())
    problem = compare(
        Case({}, {"y": expected}),
        lambda _: [expected + error * moved],
        record,
        Gate(),
        Golden("forward", "g.npz", noise),
    )
    assert (problem is None) == replays


@pytest.mark.parametrize("format", ["onnx", "ts-trace"])
def test_a_model_that_handles_missing_values_is_right_on_them_or_refused(tmp_path, format):
    import torch

    from tests.driving import assert_same_answers, export, randn

    class Floor(torch.nn.Module):
        def forward(self, x):
            return x.amin(1).nan_to_num(7.0)

    try:
        export(Floor().eval(), randn((1, 5, 4), (2, 9, 4)), tmp_path / "out", to=format)
    except modelport.VerificationError as error:
        assert format == "onnx" and "some NaNs" in str(error)
    else:
        x = randn((2, 6, 4))[0]["x"]
        x[:, 3, :2] = torch.nan
        assert_same_answers(modelport.load(tmp_path / "out"), Floor(), [{"x": x}])


def test_a_measured_shortfall_rejects_however_few_the_samples(tmp_path):
    """The second product reads the differences of pairs of like features."""
    half, head = weight(64, 128), weight(128, 32)
    weights = {"a": np.hstack([half, half + 0.03 * RANDOM.permutation(half)]), "b": 50 * np.vstack([head, -head])}
    nodes = [helper.make_node("MatMul", ["x", "a"], ["p"]), helper.make_node("Relu", ["p"], ["q"])]
    nodes.append(helper.make_node("MatMul", ["q", "b"], ["y"]))
    onnx.save(graph_model(nodes, {"x": ["batch", 64]}, weights, ("y",)), tmp_path / "model.onnx")
    with pytest.raises(modelport.VerificationError, match="onnx-int8 rejected"):
        in_int8(tmp_path / "model.onnx", list(RANDOM.standard_normal((12, 1, 64), np.float32)), tmp_path)


def test_the_cache_keeps_no_sample(classifier, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path / "cache"))
    in_int8(classifier, list(points([0, 1, 2] * 5)[:, None]), tmp_path)
    kept = {file.suffix for file in (tmp_path / "cache").rglob("*") if file.is_file()}
    assert ".onnx" in kept and not kept & {".npz", ".npy", ".pickle"}


@pytest.mark.parametrize(
    ("held_out", "in_a_batch", "shortfall"),
    [(0, 0, None), (1, 5, None), (2, None, "can be expected to agree on only 98.6%"), (0, 20, "98.0% of the rows")],
)
def test_classes_are_not_passed_on_a_lucky_count(tmp_path, held_out, in_a_batch, shortfall):
    def probe(kind, rows, flips):
        case = Case({"x": np.arange(rows) % 100 + (np.arange(rows) < flips)}, {"y": np.arange(rows) % 100})
        write_case(tmp_path / f"{kind}.npz", case)
        return (Probe(tmp_path / f"{kind}.npz", kind, kind),)

    batches = () if in_a_batch is None else probe("shape", 1000, in_a_batch)
    checks = LossyChecks(probe("sample", 250, held_out), batches, (), {}, batches)
    (tmp_path / "kept").mkdir()
    found = check_lossy(lambda inputs: {"y": inputs["x"]}, checks, Gate(), tmp_path / "kept")
    assert [shortfall in each.text for each in found.shortfalls] == [True] * bool(shortfall)


@pytest.mark.parametrize(("flips", "shortfall"), [(5, None), (30, 'output "y" differs in column 7 on 30 of 1000 rows')])
def test_one_column_of_many_flags_does_not_hide_among_the_others(flips, shortfall):
    flags, fidelity = RANDOM.random((1000, 40)) < 0.5, Fidelity(Gate())
    got = flags.copy()
    got[:flips, 7] ^= True
    fidelity.add(Case({}, {"y": flags}), {"y": got})
    assert fidelity.shortfall() == shortfall
