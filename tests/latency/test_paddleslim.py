import json
import os
import pickle

import pytest
from onnx import helper

import modelport
from modelport.latency.paddleslim import import_table
from modelport.recipes.paddle_lite import load_predictor, nearest_interpolate
from tests.driving import command
from tests.tiny_onnx import graph_model, weight

TEXT = """phone,paddle-lite 2.0,2020-01-01
conv2d,1,1,1,16,28,28,32,1,3,1,1,1\t2.5
conv2d,1,1,1,16,56,56,32,1,3,1,1,1\t10
pooling,0,1,32,28,28,2,0,2,0,1\t0.25
relu,1,32,28,28\t0.125
softmax,1,1,1000,1,1\t0.5
lrn,1,32,28,28\t3
"""
CONV = "conv2d in=(-1, 16, 28, 28) weight=(32, 16, 3, 3) out=(-1, 32, 28, 28) pad=1 stride=1 group=1 dilation=1"
KEYED = {
    f"{CONV} quant=None bit_length=None": 2.5,
    f"{CONV} quant=True bit_length=8": 1.5,
    "pool2d in=(1, 32, 28, 28) out=(1, 32, 14, 14) stride=2 kernel=2x2 pad=0 flag_global=0 type=max)": 0.25,
    "matmul_v2 X=(1, 1280) Y=(1280, 1000) out=(1, 1000) quant=None bit_length=None": 2,
    "elementwise_mul X=(1, 16, 28, 28) Y=(1, 16, 1, 1) axis=-1 out=(1, 16, 28, 28)": 0.02,
    "concat in=(1, 16, 28, 28)(1, 8, 28, 28) axis=1 out=(1, 24, 28, 28)": 0.05,
    "swish in=(1, 32, 112, 112) out=(1, 32, 112, 112)": 9.0,
    "fill_constant": 0.001,
}


def network(size):
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("MaxPool", ["b"], ["y"], kernel_shape=[2, 2], strides=[2, 2]),
    ]
    return graph_model(nodes, {"x": [1, 16, size, size]}, {"w": weight(32, 16, 3, 3)})


def imported(folder, name, content):
    (folder / name).write_bytes(content)
    (folder / "device").mkdir()
    done = command("latency", "import", folder / name, "-o", folder / "device/phone.json", "--json")
    return folder / "device", json.loads(done.stdout)


def test_a_text_table_gives_its_own_rows_and_interpolates_between_them(tmp_path):
    folder, facts = imported(tmp_path, "table.txt", TEXT.encode())
    assert (facts["left_out"], facts["runtime"]) == ({"lrn": 1}, "paddle-lite")
    predictor = modelport.LatencyPredictor(folder / "phone.json")
    exact, between = predictor.predict(network(28)), predictor.predict(network(40))
    assert [(each.latency_ms, each.basis) for each in exact.kernels] == [(2.5, "table"), (0.25, "table")]
    assert (between.kernels[0].latency_ms, between.kernels[0].basis) == (
        pytest.approx(2.5 * 40**2 / 28**2, 0.01),
        "neighbours",
    )


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.replace("\n", "\r\n\r\n").encode("utf-16"),
        TEXT.replace("\t", ",").upper().encode("utf-8-sig"),
        TEXT.replace(",", ";").replace("\t", ";").replace("2.5", "2,5").encode(),
        TEXT.replace("\t", "   ").replace(",", ", ").encode(),
        TEXT.partition("\n")[2].encode(),
    ],
    ids=["utf-16", "commas", "semicolons", "spaces", "no header"],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(saved, tmp_path):
    (tmp_path / "clean.txt").write_text(TEXT)
    (tmp_path / "saved.txt").write_bytes(saved)
    assert import_table(tmp_path / "saved.txt")[0].tables == import_table(tmp_path / "clean.txt")[0].tables


def test_a_bad_row_is_named_by_its_line(tmp_path):
    (tmp_path / "table.txt").write_text(TEXT.replace("56,56", "56"))
    with pytest.raises(modelport.InputError, match=r"table\.txt:3 "):
        import_table(tmp_path / "table.txt")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickled_table_is_read_in_every_protocol(protocol, tmp_path):
    (tmp_path / "SD710_threads_4_power_mode_0.pkl").write_bytes(pickle.dumps(KEYED, protocol))
    profile, left_out = import_table(tmp_path / "SD710_threads_4_power_mode_0.pkl")
    assert (profile.cpu.name, profile.threads, len(profile.tables), left_out) == ("SD710", 4, 7, {"fill_constant": 1})


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "table.pkl").write_bytes(pickle.dumps({"relu": Payload()}))
    with pytest.raises(modelport.InputError, match="never unpickled"):
        import_table(tmp_path / "table.pkl")
    assert not (tmp_path / "ran").exists()


def test_load_predictor_takes_paddleslims_rows(tmp_path):
    folder, _ = imported(tmp_path, "table.pkl", pickle.dumps(KEYED))
    asked = [
        ("conv2d", "fp32", [1, 16, 32, 3, 1, 1, 1, 784, 784], 2.5),
        ("conv2d", "int8", [1, 16, 32, 3, 1, 1, 1, 784, 0, 0], 1.5),
        ("matmul", "fp32", [1, 1280, 1000, 0, 0], 2),
        ("matmul_v2", "int8", [1, 1280, 1000, 0, 0], 2),
        ("pool2d", "fp32", [1, 32, 2, 2, 0, 784, 196, 0], 0.25),
        ("elementwise_mul", "fp32", [16, 28, 28, 0, 16, 1, 1], 0.02),
        ("concat", "fp32", [1, 784, 16, 8, 0, 0], 0.05),
        ("swish", "fp32", [1, 32, 112, 112], 9),
    ]
    for op, data_type, row, ms in asked:
        assert load_predictor(op, folder, data_type).predict([row, row]).tolist() == [ms, ms], op
    with pytest.raises(modelport.InputError, match="no timing of tanh"):
        load_predictor("tanh", folder).predict([[1, 2, 3, 4]])
    with pytest.raises(modelport.InputError, match="input area, output area"):
        load_predictor("conv2d", folder).predict([[1, 2, 3]])
    done = command("recipe", "paddle-lite", "--op_type", "swish", "--op-dir", folder, "--rows", "1,32,112,112")
    assert json.loads(done.stdout) == [9]


def test_nearest_interpolate_takes_the_nearest_row_and_the_first_of_a_tie():
    assert nearest_interpolate([2, 2], [[0, 0, 1.0], [3, 2, 2.0], [2, 3, 3.0]]) == 2
    assert nearest_interpolate([1], []) is None
    with pytest.raises(modelport.InputError, match="needs 1 features"):
        nearest_interpolate([1], [[1, 2, 3]])
