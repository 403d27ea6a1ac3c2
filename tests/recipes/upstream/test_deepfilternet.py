"""The recipe on DeepFilterNet's own code, with seeded random weights. CONTRIBUTING.md has the environment."""

import json
import tarfile

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from modelport.recipes.deepfilternet import INPUTS, OUTPUTS
from tests.driving import command, seeded_weights

pytest.importorskip("libdf")
tract = pytest.importorskip("tract")


@pytest.fixture(scope="module", params=["deepfilternet3", "deepfilternet2"])
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    seeded_weights("deepfilternet", folder / "Mine", "--model", request.param)
    more = ["--simplify", "--full", "--pf"] if request.param == "deepfilternet3" else []
    done = command("recipe", "deepfilternet", folder / "out", "-m", folder / "Mine", "--json", *more)
    statuses = [each["status"] for each in json.loads(done.stdout)["files"] if each["path"].endswith(".onnx")]
    assert statuses == ["verified"] * (3 + bool(more))
    return folder


def vectors(folder, part, side):
    with np.load(folder / "out" / f"{part}_{side}.npz") as saved:
        return dict(saved)


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-4 * np.abs(expected).max())


class OnnxPart(torch.nn.Module):
    def __init__(self, path, padding=()):
        super().__init__()
        self.session, self.padding = onnxruntime.InferenceSession(path), padding

    def forward(self, *inputs):
        feed = {port.name: each.numpy() for port, each in zip(self.session.get_inputs(), inputs, strict=True)}
        outputs = (*map(torch.from_numpy, self.session.run(None, feed)), *self.padding)
        return outputs if outputs[1:] else outputs[0]


@pytest.mark.parametrize("frames", [1, 7, 1000])
def test_the_parts_chained_give_pytorchs_audio(written, frames):
    from modelport.recipes.model_files import deepfilter_model

    model = deepfilter_model._load(written / "Mine", False, "best")
    # The whole model drops its look-ahead from the features, and so needs more frames than that. The parts do not.
    if frames <= 2:
        model.pad_feat = model.pad = torch.nn.Identity()
    time = np.arange(frames * 480) / 48000
    features = deepfilter_model._features(0.3 * np.sin(900 * time) + np.random.default_rng(1).normal(0, 0.1, time.size))

    @torch.no_grad()
    def enhance():
        spectrum = model(*(each.clone() for each in features.values()))[0]
        return deepfilter_model._transform().synthesis(torch.view_as_complex(spectrum[:, 0].contiguous()).numpy())

    expected = enhance()
    has_alpha = type(model).__module__.endswith("2")
    for part in INPUTS:
        padding = (torch.zeros(()),) if has_alpha and part == "df_dec" else ()
        setattr(model, part, OnnxPart(written / "out" / f"{part}.onnx", padding))
    assert expected.shape == (1, frames * 480) and np.abs(expected).max() > 0
    assert_close(enhance(), expected)


@pytest.mark.parametrize("part", INPUTS)
def test_a_part_has_upstreams_names_and_axes(written, part):
    model = onnx.load(written / "out" / f"{part}.onnx")
    assert [(each.domain, each.version) for each in model.opset_import] == [("", 12)]
    for ports, names in ((model.graph.input, INPUTS[part]), (model.graph.output, OUTPUTS[part])):
        assert tuple(port.name for port in ports) == names
        for port in ports:
            named = {n: dim.dim_param for n, dim in enumerate(port.type.tensor_type.shape.dim) if dim.dim_param}
            assert named == {1 if port.name in ("emb", "lsnr", "coefs") else 2: "S"}


@pytest.mark.parametrize("part", INPUTS)
def test_tract_runs_a_part_whole_and_frame_by_frame_as_the_rust_runtime_does(written, part):
    inputs, outputs = vectors(written, part, "input"), vectors(written, part, "output")
    path = written / "out" / f"{part}.onnx"
    whole = tract.onnx().load(path).into_model().into_runnable().run([inputs[name] for name in INPUTS[part]])
    for name, got in zip(OUTPUTS[part], whole, strict=True):
        assert_close(got.to_numpy(), outputs[name])

    def axis(name):
        return 1 if name in ("emb", "lsnr", "coefs") else 2

    pulsed = tract.onnx().load(path).into_model()
    pulsed.transform(tract.Pulse(1, symbol="S"))
    state = pulsed.into_runnable().spawn_state()
    frames = [
        [each.to_numpy() for each in state.run([inputs[name].take([n], axis(name)) for name in INPUTS[part]])]
        for n in range(100)
    ]
    for name, parts in zip(OUTPUTS[part], zip(*frames, strict=True), strict=True):
        assert_close(np.concatenate(parts, axis(name)), outputs[name])


def test_the_archive_is_flat_and_holds_the_files_beside_it(written):
    with tarfile.open(written / "out" / "Mine_onnx.tar.gz") as archive:
        assert archive.getnames() == ["enc.onnx", "erb_dec.onnx", "df_dec.onnx", "config.ini"]
        for name in archive.getnames():
            assert archive.extractfile(name).read() == (written / "out" / name).read_bytes()


def test_no_check_labels_the_files_not_run(tmp_path):
    seeded_weights("deepfilternet", tmp_path / "Mine")
    done = command("recipe", "deepfilternet", tmp_path / "out", "--model_base_dir", tmp_path / "Mine", "--no-check")
    assert [line.split()[-1] for line in done.stdout.splitlines()[:3]] == ["not-run"] * 3
