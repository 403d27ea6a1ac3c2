"""`package --for web`, opened by the real libraries in the real browser."""

import json

import numpy as np
import onnx
import pytest
import transformers

import modelport
from modelport.backends.web.package import package_for_web
from modelport.build.targets.platforms import folder_of
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.core.errors import InputError
from tests.build.deploy.pages import TRANSFORMERS, add_transformers, in_page
from tests.build.deploy.served_bundle import parse, write_bundle
from tests.build.targets.served_elsewhere import reach
from tests.driving import command
from tests.runtime.tasks.tiny_models import bert

SUM = "(float[1, 4] x, float[1, 4] before) => (float[1, 4] after) { more = Add(x, before) after = Mul(more, w) }"
TEXTS = ["the cat sat", "a dog on the mat"]


def summing(folder, **record):
    """Its weights are in a side file."""
    model = parse(SUM)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((1, 4), 2, np.float32), "w"))

    def save(path):
        onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data", size_threshold=0)

    first = {"before": np.float32([[1, 2, 3, 4]])}
    return open_bundle(write_bundle(folder, model, state={"after": "before"}, first=first, save=save, **record))


def test_a_pipeline_of_transformers_js_gives_the_answers_of_transformers(tmp_path, monkeypatch):
    reach("web", monkeypatch)
    (site := tmp_path / "site").mkdir()
    add_transformers(site)
    source = bert(tmp_path / "source", transformers.BertForSequenceClassification)
    modelport.export(source, None, tmp_path / "out", budget=1)
    told = json.loads(command("package", tmp_path / "out", "--for", "web", "-o", site / "models/m", "--json").stdout)
    assert told["opens_in"] == ["onnxruntime-web", "transformers.js"]
    assert told["models"][0]["checked"].startswith("golden vectors replayed on onnxruntime-web")
    assert str(tmp_path) not in (site / "models/m/config.json").read_text()
    got = in_page(site, f"{TRANSFORMERS} return (await pipeline('text-classification', 'm'))({json.dumps(TEXTS)});")
    for ours, theirs in zip(got, transformers.pipeline("text-classification", str(source))(TEXTS), strict=True):
        assert ours == theirs | {"score": pytest.approx(theirs["score"], abs=1e-5)}


def test_onnxruntime_web_opens_a_graph_and_its_state_by_their_addresses(tmp_path, monkeypatch):
    reach("web", monkeypatch)
    found = package_for_web(summing(tmp_path / "b"), site := tmp_path / "site", None, (), False)
    assert found.opens_in == ("onnxruntime-web",) and "not run in a browser" in found.models[0].checked
    (site / "ort").symlink_to(folder_of("web") / "onnxruntime-web")
    script = """
        const ort = await import("/ort/ort.wasm.min.mjs"), index = await (await fetch("modelport.json")).json();
        const session = await ort.InferenceSession.create(index.models[0].files.forward);
        const { file, dims } = index.entries.forward.initial_state.before;
        const before = new ort.Tensor(new Float32Array(await (await fetch(file)).arrayBuffer()), dims);
        return [...(await session.run({ x: before, before })).after.data];
    """
    assert in_page(site, script) == [4, 8, 12, 16]


def test_only_its_own_folder_is_replaced_and_only_with_force(tmp_path):
    bundle = summing(tmp_path / "b")
    package_for_web(bundle, tmp_path / "site", None, (), False)
    with pytest.raises(InputError, match="Use --force"):
        package_for_web(bundle, tmp_path / "site", None, (), False)
    (tmp_path / "site/index.html").write_text("mine")
    package_for_web(bundle, tmp_path / "site", None, (), True)
    assert (tmp_path / "site/index.html").read_text() == "mine"
    (tmp_path / "site/modelport.json").unlink()
    with pytest.raises(InputError, match="left alone"):
        package_for_web(bundle, tmp_path / "site", None, (), True)


def test_an_artifact_with_kernels_is_refused_with_the_way_out(tmp_path):
    with pytest.raises(InputError, match=r"do not run in a browser\. Build the bundle with --target web"):
        package_for_web(summing(tmp_path / "b", options={"kernels": True}), tmp_path / "site", None, (), False)
    assert not (tmp_path / "site").exists()
