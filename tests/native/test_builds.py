"""The kernels built in other ways: with sanitizers, for other CPUs, and by an installation."""

import dataclasses
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from modelport.runtime.engines.onnx.kernels import usable_paths
from tests.native.draws import random_nodes, references
from tests.native.nodes import assert_agrees, in_host, one_of

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "native"
BUILD = runpy.run_path(str(NATIVE / "build.py"))
SOURCES = [*sorted(NATIVE.glob("*.cpp")), HERE / "host.cpp"]
ARM_COMPILER = "aarch64-linux-gnu-g++"

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {' and '.join(programs)}")


def compiled(folder, names=(), sources=(), flags=(), compiler=("c++",)):
    paths = names if isinstance(names, dict) else {name: BUILD["known_paths"](compiler)[name] for name in names}
    return BUILD["compile_all"](compiler, paths, sources, flags, folder)


def linked(folder, objects, flags=(), compiler=("c++",)):
    subprocess.run([*compiler, *flags, "-pthread", *objects, "-o", folder / "host"], check=True)
    return str(folder / "host")


def assert_all_agree(command, path, callers=1, every=1, threads=2, only=""):
    """`only` is how the operators' names end."""
    pairs = [pair for pair in zip(random_nodes(), references(), strict=True) if pair[0].operator.endswith(only)]
    nodes, answers = zip(*pairs[::every], strict=True)
    for node, outputs, expected in zip(nodes, in_host(command, nodes, path, callers, threads), answers, strict=True):
        assert not isinstance(outputs, str), f"{node}: {outputs}"
        assert_agrees(node, outputs, expected)


SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """Unoptimized, which compiles many times faster, and checks every access that the source has."""
    folder = tmp_path_factory.mktemp("sanitized")
    names = dict.fromkeys([usable_paths()[0], "portable"])
    objects = compiled(folder, list(names), SOURCES, [*SANITIZERS, "-O0", "-w"])
    return linked(folder, objects, SANITIZERS)


@pytest.fixture(scope="module")
def thread_sanitized(tmp_path_factory):
    """ThreadSanitizer cannot place its shadow memory where the kernel spreads addresses too widely."""
    folder, flags = tmp_path_factory.mktemp("threads"), ["-fsanitize=thread"]
    objects = compiled(folder, list(dict.fromkeys([usable_paths()[0], "portable"])), SOURCES, [*flags, "-O0", "-w"])
    return ["setarch", "--addr-no-randomize", linked(folder, objects, flags)]


@pytest.fixture(scope="module")
def plain_objects(tmp_path_factory):
    objects = compiled(tmp_path_factory.mktemp("plain"), ["portable"], SOURCES, ["-O0", "-w"])
    return {each.stem: each for each in objects}


@pytest.mark.parametrize("path", dict.fromkeys([usable_paths()[0], "portable"]))
def test_no_sanitizer_finds_a_fault(sanitized, path):
    assert_all_agree([sanitized], path, every=1 if path == usable_paths()[0] else 4)


def test_eight_threads_call_one_node_at_once_and_get_the_same_bytes(sanitized):
    assert_all_agree([sanitized], usable_paths()[0], callers=8, every=9)


@pytest.mark.parametrize("threads", [3, 16, 128])
def test_no_two_tasks_of_a_grid_race(thread_sanitized, threads):
    assert_all_agree(thread_sanitized, usable_paths()[0], every=5, threads=threads)


def misshapen(node, rng):
    """With one input of another shape or type, or one attribute changed."""
    inputs, attributes, at = list(node.inputs), dict(node.attributes), rng.integers(len(node.inputs))
    numbers = [name for name, value in attributes.items() if np.asarray(value).dtype != float]
    if numbers and rng.random() < 0.5:
        value = np.array(attributes[name := one_of(rng, *numbers)])
        changed = one_of(rng, value + 1, value - 1, 2 * value, 0 * value, 0 * value + 2**30, 0 * value + 2**62, -value)
        is_changed = rng.random(value.shape) < (0.1 if name.endswith("_steps") else 1)
        attributes[name] = np.where(is_changed, changed, value).tolist()
        return dataclasses.replace(node, attributes=attributes)
    shape = list(np.shape(inputs[at]))
    axis = rng.integers(len(shape) + 1)
    before, size, after = shape[:axis], [*shape, 1][axis], shape[axis + 1 :]
    sizes = one_of(rng, [], [0], [size + 1], [max(size - 1, 0)], [1, size], [size, 2])
    inputs[at] = np.resize(inputs[at], [*before, *sizes, *after]).astype(one_of(rng, *[inputs[at].dtype] * 9, np.uint8))
    return dataclasses.replace(node, inputs=inputs)


def test_a_misshapen_node_is_refused_or_stays_inside_its_tensors(sanitized):
    rng = np.random.default_rng(0)
    small = [node for node in random_nodes() if sum(np.size(each) for each in node.inputs) < 8000]
    nodes = [misshapen(node, rng) for node in small for _ in range(12)]
    reasons = [each for each in in_host([sanitized], nodes, usable_paths()[0]) if isinstance(each, str)]
    assert len(nodes) > len(reasons) > len(nodes) / 2
    assert len({reason.partition(": ")[2] for reason in reasons}) > 25


@on_x86
@pytest.mark.skipif(
    not Path("/usr/include/simde").exists() or "avx2" not in usable_paths(), reason="needs SIMDe and AVX2"
)
@pytest.mark.parametrize("path", ["avx-vnni", "avx512", "avx512-vnni", "avx512-bf16"])
def test_a_path_that_this_cpu_lacks_agrees_in_emulation(tmp_path, plain_objects, path):
    if path in usable_paths():
        pytest.skip("this CPU runs it, in test_operators.py")
    defines = " ".join(flag for flag in BUILD["PATHS"][path].split() if flag.startswith("-D"))
    flags = ["-O1", "-w", "-Wno-psabi", "-include", HERE / "emulated.h"]
    objects = compiled(tmp_path, {path: f"{defines} -mavx2 -mfma"}, [HERE / "every_feature.cpp"], flags)
    others = [each for name, each in plain_objects.items() if name != "cpu"]
    assert_all_agree([linked(tmp_path, objects + others)], path)


@on_x86
@needs("qemu-x86_64-static")
def test_the_installed_code_runs_on_an_emulated_cpu_with_avx2_alone(tmp_path, plain_objects):
    from modelport.runtime.engines.onnx.kernels import LIBRARY

    host = linked(tmp_path, [plain_objects["host"], LIBRARY])
    assert_all_agree(["qemu-x86_64-static", "-cpu", "Haswell", host], "avx2", every=3)
    # With no path named, one that the CPU lacks would end in an illegal instruction.
    assert_all_agree(["qemu-x86_64-static", "-cpu", "Nehalem", host], "", every=15)
    refusal = in_host(["qemu-x86_64-static", "-cpu", "Haswell", host], random_nodes()[:1], "avx512")[0]
    assert "names a path that this CPU cannot run" in refusal


@needs(ARM_COMPILER, "qemu-aarch64-static")
def test_arms_paths_agree_in_emulation(tmp_path):
    compiler = [ARM_COMPILER]
    assert list(BUILD["known_paths"](compiler)) == ["neon-i8mm", "neon-dot", "portable"]
    objects = compiled(tmp_path, ["neon-i8mm", "neon-dot"], [], ["-Werror"], compiler)
    objects += compiled(tmp_path, ["portable"], SOURCES, ["-O0", "-w"], compiler)
    host = linked(tmp_path, objects, ["-static"], compiler)
    assert_all_agree(["qemu-aarch64-static", "-cpu", "neoverse-n1", host], "neon-dot", every=2)
    assert_all_agree(["qemu-aarch64-static", "-cpu", "max", host], "neon-i8mm", only="Int8")
    assert_all_agree(["qemu-aarch64-static", "-cpu", "cortex-a53", host], "", every=25)


@on_x86
def test_a_path_that_the_assembler_lacks_is_left_out_and_the_others_stay():
    paths = BUILD["known_paths"](["c++", "-Wa,-march=generic64+avx2+fma+f16c"])
    assert list(paths) == ["avx2", "portable"]


def test_an_object_is_compiled_once_unless_it_has_warnings(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELPORT_OBJECTS", str(tmp_path / "objects"))
    (compiler := tmp_path / "c++").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    (clean := tmp_path / "clean.cpp").write_text("int one() { return 1; }")
    (unused := tmp_path / "unused.cpp").write_text("int two(int x) { return 2; }")
    compiled(tmp_path, {}, [clean, unused], [], [str(compiler)])
    with pytest.raises(subprocess.CalledProcessError):
        compiled(tmp_path, {}, [clean, unused], ["-Werror"], [str(compiler)])
    assert [(tmp_path / "calls").read_text().count(name) for name in ("clean.cpp", "unused.cpp")] == [1, 2]


def test_a_library_that_needs_a_newer_system_is_not_called_manylinux():
    tag = runpy.run_path(str(NATIVE / "hook.py"))["platform_tag"]
    assert tag(b"\0GLIBC_2.27\0GLIBCXX_3.4.21\0CXXABI_1.3.9\0") == f"manylinux_2_28_{platform.machine()}"
    for needed in (b"\0GLIBC_2.34\0", b"\0GLIBC_2.27\0GLIBCXX_3.4.29\0", b"\0libc.musl-x86_64.so.1\0"):
        assert tag(needed) == f"linux_{platform.machine()}"


@pytest.mark.skipif("MODELPORT_ORT_INCLUDE" not in os.environ, reason="needs the folder of onnxruntime_c_api.h")
def test_our_declarations_are_those_of_the_real_header():
    checks = HERE / "against_header.cpp"
    declared = re.findall(r"using (\w+) =\s+Entry<", (NATIVE / "runtime_api.h").read_text())
    assert declared == re.findall(r"^ENTRY\((\w+)\)", checks.read_text(), re.MULTILINE)
    command = ["c++", "-std=c++17", "-fsyntax-only", f"-I{os.environ['MODELPORT_ORT_INCLUDE']}", checks]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_without_a_compiler_a_wheel_is_built_without_the_library(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    done = subprocess.run(
        command, cwd=NATIVE.parent, env=os.environ | {"CXX": "/no/compiler"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "kernels were not compiled" in done.stdout + done.stderr
    (wheel,) = tmp_path.glob("*-any.whl")
    assert not [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")]
