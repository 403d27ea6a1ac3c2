"""Reading a .pt2 file runs no code from it. Each payload here would only make an empty folder."""

import io
import json
import os
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from modelport.build.examine.describe import describe
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature
from modelport.runtime.engines.runner import Settings
from modelport.runtime.engines.torch import pt2
from modelport.runtime.engines.torch.pt2_graph import code_in_graph, is_arithmetic

CODE = "__import__('os').mkdir('ran')"
GRAPH, WEIGHTS, CONSTANTS = "models/model.json", "data/weights/model_weights_config.json", "data/constants/model"


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def members(tmp_path, monkeypatch):
    """Those of a released bundle's artifact."""
    monkeypatch.chdir(tmp_path)
    with tarfile.open(Path(__file__).parents[1] / "bundle/format-1.tar.gz") as tar:
        file = tar.extractfile(next(each for each in tar if each.name.endswith(".pt2")))
        with zipfile.ZipFile(io.BytesIO(file.read())) as archive:
            return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def save(members, prefix="model/"):
    with zipfile.ZipFile("model.pt2", "w") as archive:
        for name, data in members.items():
            archive.writestr(prefix + name, data)
    return Path("model.pt2")


def edited(members, name, change):
    change(data := json.loads(members[name]))
    return {name: json.dumps(data)}


def in_sample_inputs(members):
    return {"data/sample_inputs/model.pt": pickled(((Payload(),), {}))}


def in_older_weights(members):
    return {"data/weights/model.pt": pickled({"weight": Payload()})}


def in_a_weight(members):
    payload = {"path_name": "weight_9", "is_param": False, "use_pickle": True, "tensor_meta": None}
    config = edited(members, WEIGHTS, lambda data: data["config"].update(more=payload))
    return config | {"data/weights/weight_9": pickled(Payload())}


def in_a_constant(members):
    payload = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": False, "tensor_meta": None}
    return {f"{CONSTANTS}_constants_config.json": json.dumps({"config": {"more": payload}})}


def in_a_library(members):
    return {"data/aotinductor/model/model.so": b""}


def in_a_size(members):
    def change(data):
        tensor = next(iter(data["graph_module"]["graph"]["tensor_values"].values()))
        tensor["sizes"][0] = {"as_expr": {"expr_str": CODE, "hint": None}}

    return edited(members, GRAPH, change)


def in_a_guard(members):
    inputs = {"data/sample_inputs/model.pt": pickled(((torch.ones(2, 3),), {}))}
    return inputs | edited(members, GRAPH, lambda data: data.update(guards_code=[CODE]))


def in_an_arguments_name(members):
    def change(data):
        data["graph_module"]["module_call_graph"][0]["signature"]["forward_arg_names"] = [f"x={CODE}"]

    return edited(members, GRAPH, change)


@pytest.mark.parametrize(
    "hide",
    [
        in_sample_inputs, in_older_weights, in_a_weight, in_a_constant, in_a_library, in_a_size, in_a_guard,
        in_an_arguments_name,
    ],
)  # fmt: skip
def test_code_is_refused_by_inspect_and_by_the_runtime(members, hide):
    path = save(members | hide(members))
    with pytest.raises(InputError, match="could run code"):
        describe(path)
    with pytest.raises(InputError, match="could run code"):
        pt2.open_artifact(path, Signature(()), Settings(1))
    assert not Path("ran").exists()


def test_code_in_the_layout_of_older_torch_is_refused(members):
    with pytest.raises(InputError, match="could run code"):
        describe(save({"version": "8.2", "serialized_state_dict.pt": pickled(Payload())}, prefix=""))


def test_a_plain_file_is_read(members):
    path = save(members | {"data/sample_inputs/model.pt": pickled(((torch.ones(2, 3),), {}))})
    assert describe(path).artifacts[0].operators["aten.linear.default"] == 1


def test_the_sizes_and_guards_that_torch_writes_are_data():
    size = "Add(FloorDiv(Symbol('s7', positive=True, integer=True), Integer(2)), Float('1.5e-3', precision=53), -oo)"
    guards = ["L['x'].size()[1] % 2 != 0", "max(1, math.trunc(L['a'][0].b.size()[0] / 2)) <= 9 and not False"]
    assert not list(code_in_graph({"expr_str": size}))
    assert all(is_arithmetic(guard, is_guard=True) for guard in guards)
    for code in ("Abs('exit()')", "Symbol('s').__class__", "eval(chr(49))", "[s for s in ()]"):
        assert list(code_in_graph({"expr_str": code}))
    for code in ("torch.os.getcwd()", "max(['1'], key=eval)", "L['x'].__class__"):
        assert not is_arithmetic(code, is_guard=True)
