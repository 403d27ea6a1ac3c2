import json
from pathlib import Path

import pytest

import modelport
from modelport.recipes.paddle_lite import opt_model
from tests.backends.paddle.running import NETWORKS, needs_lite, script
from tests.driving import command


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my models")
    flags = "--model", NETWORKS, "--kind", "mobilenet", "--input_shape", "1,3,32,32", "--data-type", "int8"
    done = command("recipe", "paddle-lite", *flags, "--save_dir", "saved", "--json", cwd=folder)
    return folder, {each["path"]: each["status"] for each in json.loads(done.stdout)["files"]}


def test_a_classifier_without_samples_is_saved_with_its_int8_unjudged(classifier):
    assert classifier[1] == {
        "saved/fp32model.pdmodel": "verified",
        "saved/fp32model.pdiparams": "verified",
        "saved/int8model/model.pdmodel": "unjudged",
        "saved/int8model/model.pdiparams": "unjudged",
    }


def test_a_live_detector_is_saved_with_its_three_inputs(tmp_path):
    script(
        """
        from modelport.recipes.paddle_lite import save_det_model
        from paddle import inference
        model, samples = networks.Detector(), networks.get_samples("detector")
        paths = save_det_model(model, [2, 3, 32, 32], "saved", "int8", True, samples=samples)
        assert paths == ("saved/int8model/int8model.pdmodel", "saved/int8model/int8model.pdiparams")
        assert model.training and paddle.in_dynamic_mode()
        predictor = inference.create_predictor(inference.Config(*paths))
        assert predictor.get_input_names() == ["image", "im_shape", "scale_factor"]
        inputs = {name: paddle.to_tensor(array[:2]) for name, array in samples[0].items()}
        model.eval()
        wanted, got = model(inputs)["bbox"].numpy(), predictor.run(list(inputs.values()))[0].numpy()
        assert 0 < np.linalg.norm(got - wanted) < 0.1 * np.linalg.norm(wanted)
        """,
        tmp_path,
    )


@needs_lite
def test_opt_writes_both_kinds_of_file_and_a_failure_leaves_nothing(classifier, monkeypatch):
    monkeypatch.chdir(classifier[0])
    files = {"model_file": "saved/int8model/model.pdmodel", "param_file": "saved/int8model/model.pdiparams"}
    with pytest.raises(modelport.VerificationError, match="opt wrote no model"):
        opt_model(**files, valid_targets="abacus")
    assert not Path("opt_models_tmp").exists()
    protobuf, buffer = Path(opt_model(**files)), Path(opt_model(**files, optimize_out_type="naive_buffer"))
    assert sorted(path.name for path in protobuf.parent.iterdir()) == ["model", "params"]
    assert (protobuf.name, list(buffer.parent.iterdir())) == ("model", [buffer.parent / "model.nb"])
    assert buffer.stat().st_size < Path("saved/fp32model.pdiparams").stat().st_size / 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "name a function"),
        (("opt_model", "--model_file", "a.pdmodel", "--param_file", "a.pdiparams"), "is not a file"),
        (("save-det-model", "--model", NETWORKS), "needs --input_shape, --save_dir"),
        (("--model", NETWORKS, "--input_shape", "1", "0", "--save_dir", "out"), "is not a shape"),
    ],
)
def test_bad_flags_get_one_error(arguments, words, tmp_path):
    assert words in command("recipe", "paddle-lite", *arguments, cwd=tmp_path, status=2).stderr
    assert not list(tmp_path.iterdir())
