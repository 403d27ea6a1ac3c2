"""Read PaddleSlim's latency tables: the text form, and the pickled dict, which is read without unpickling it."""

import dataclasses
import math
import pickletools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from modelport.build.samples.text_files import read_text
from modelport.latency import paddle_kernels as paddle
from modelport.latency import regressor
from modelport.latency.kernel import Kernel
from modelport.latency.profile import MAX_PROFILE_BYTES, DeviceProfile, Table, new_profile
from modelport.runtime.core.errors import InputError
from modelport.runtime.system.cpu import Cpu

_LEAST_FOR_REGRESSOR, _TREES = 40, 200
_STRUCTURE = {"PROTO", "FRAME", "EMPTY_DICT", "DICT", "MARK", "SETITEM", "SETITEMS", "MEMOIZE", "STOP"}
_NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?"


def import_table(path: Path) -> tuple[DeviceProfile, Counter[str]]:
    """The profile, and how many rows of each operator were left out, as unknown or of unknown size."""
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path of the table.")
    if path.stat().st_size > MAX_PROFILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_PROFILE_BYTES >> 20} MiB for a latency table.")
    with path.open("rb") as file:
        is_pickle = re.match(rb"\x80[\x02-\x05]|\(dp0|\}q", file.read(8))
    device, version, rows = _read_pickle(path) if is_pickle else _read_lines(path)
    tables, left_out = dict[str, Table](), Counter[str]()
    for op, kernel, ms in rows:
        if kernel is None or kernel.doubt or not 0 < kernel.sizes["work"] < 1 << 56:
            left_out[op] += 1
            continue
        sizes = paddle.plain(kernel).sizes
        tables.setdefault(kernel.kind, Table(tuple(sizes), [])).rows.append([*sizes.values(), max(ms, 1e-4)])
    if not tables:
        raise InputError(f"{path} has no operator that can be read. Give one of PaddleSlim's latency tables.")
    for kind, table in tables.items():
        if len(table.rows) >= _LEAST_FOR_REGRESSOR:
            fitted = regressor.fit(*table.arrays(), min(_TREES, len(table.rows) // 4))
            tables[kind] = dataclasses.replace(table, regressor=fitted)
    threads = re.search(r"threads_(\d{1,3})", path.name)
    profile = new_profile(
        paddle.PADDLE_LITE, version, Cpu(device, "unknown", ()), max(1, int(threads[1])) if threads else 1
    )
    return dataclasses.replace(profile, tables=tables), left_out


def _read_pickle(path: Path) -> tuple[str, str, list[tuple[str, Kernel | None, float]]]:
    """A dict of text to numbers needs no class, so its opcodes are enough, and nothing in the file can run."""
    values: list[object] = []
    try:
        for opcode, argument, _ in pickletools.genops(path.read_bytes()):
            if re.search("UNICODE|STRING|FLOAT|INT", opcode.name):
                values.append(argument)
            elif opcode.name not in _STRUCTURE and not opcode.name.endswith("PUT"):
                raise InputError(
                    f"{path} holds more than text and numbers ({opcode.name}), and is never unpickled. "
                    "Give the table itself, not one of its *_predictor.pkl files."
                )
    except InputError:
        raise
    except ValueError:
        raise InputError(f"{path} is truncated or damaged. Copy it again.") from None
    rows = []
    for key, ms in zip(values[::2], [*values[1::2], None], strict=False):
        if not isinstance(key, str) or not isinstance(ms, int | float) or not 0 <= ms < 1e12:
            raise InputError(f"{path} does not map operators to their milliseconds: see {str(key)[:60]!r}.")
        try:
            kernel = _from_key(key)
        except (LookupError, ValueError, ZeroDivisionError):
            kernel = None
        rows.append((key.partition(" ")[0], kernel, float(ms)))
    return path.stem.partition("_threads")[0], "unknown", rows


def _from_key(key: str) -> Kernel | None:
    """A key is like `conv2d in=(1, 3, 224, 224) weight=(24, 3, 3, 3) out=(1, 24, 112, 112) pad=1 stride=2 ...`."""
    op, fields = key.partition(" ")[0], dict(re.findall(r"(\w+)=(.*?)(?= +\w+=|$)", key))

    def shapes(name: str) -> list[list[int]]:
        found = [
            [int(size) for size in re.findall(r"-?\d+", each)] for each in re.findall(r"[(\[].*?[)\]]", fields[name])
        ]
        if any(size < 1 for shape in found for size in shape[1:]):
            raise ValueError
        return [[abs(size) for size in shape] for shape in found]

    def number(name: str) -> int:
        return int(fields[name].partition("x")[0])

    int8 = fields.get("quant") == "True"
    if fields.get("bit_length") == "16":
        return None
    if op in ("conv2d", "depthwise_conv2d"):
        tensors = (shapes(name)[0] for name in ("in", "weight", "out"))
        return paddle.conv2d(
            next(tensors), next(tensors), next(tensors), number("pad"), number("stride"), number("dilation"), int8
        )
    if op in ("matmul", "matmul_v2"):
        return paddle.matmul(shapes("X")[0], shapes("Y")[0], int8)
    if op == "fc":
        weight = shapes("weight")[0]
        return paddle.matmul([math.prod(shapes("in")[0]) // weight[0], weight[0]], weight, int8)
    if op == "pool2d":
        settings = number("kernel"), number("stride"), bool(number("flag_global")), "max" in fields["type"]
        return paddle.pool2d(shapes("in")[0], shapes("out")[0], *settings)
    if "elementwise" in op:
        return paddle.elementwise(op, shapes("X")[0], shapes("Y")[0], number("axis"))
    if op == "concat":
        return paddle.concat(shapes("in"), number("axis"))
    source = shapes("in")[0]
    if op == "split":
        axis = number("axis") % len(source)
        return paddle.node("Split", [source], [[*source[:axis], n, *source[axis + 1 :]] for n in shapes("sections")[0]])
    if op == "shuffle_channel":
        grouped = [source[0], number("group"), source[1] // number("group"), *source[2:]]
        return paddle.node("Transpose", [grouped], [grouped], perm=[0, 2, 1, 3, 4])
    if op.endswith("interp_v2"):
        return paddle.node("Resize", [source], shapes("out"), mode=b"nearest" if "nearest" in op else b"linear")
    return paddle.node(paddle.SAME_SHAPE[op], [source], [source])


def _read_lines(path: Path) -> tuple[str, str, list[tuple[str, Kernel | None, float]]]:
    """The first line is `hardware,engine,time`. Every other is an operator's fields, a tab, and its milliseconds."""
    rows, header = list[tuple[str, Kernel | None, float]](), list[str]()
    for number, text in enumerate(read_text(path).split("\n"), 1):
        line = text.replace('"', "").replace("\\t", "\t").strip(" \t,;\xa0")
        fields, _, last = line.rpartition("\t" if "\t" in line else ";")
        if re.fullmatch(_NUMBER, last.strip(), re.IGNORECASE) and fields:  # Here a comma can only be a decimal one.
            line = f"{fields},{last.replace(',', '.')}"
        words = re.split(r"\s*[,;|\t]\s*|\s+(?=\S+$)", line) if line else []
        if not words or line.startswith(("#", "sep=")):
            continue
        is_row = len(words) > 5
        if not is_row and not header and not rows:
            header = re.split(r"\s*[,;|\t]\s*", line)
            continue
        try:
            if not is_row or not 0 <= (ms := float(words[-1])) < 1e12:
                raise ValueError
            rows.append((words[0].lower(), _from_fields(words[0].lower(), words[1:-1]), ms))
        except (ValueError, ZeroDivisionError):
            raise InputError(
                f"{path}:{number} is not a row of a PaddleSlim table: {text.strip()[:80]!r}. "
                "A row is an operator's fields, separated by commas, then a tab and its latency."
            ) from None
    device, engine, *_ = *header, path.stem, "unknown"
    return device, engine if len(header) > 1 else "unknown", rows


def _from_fields(op: str, words: list[str]) -> Kernel | None:
    if op in ("conv2d", "conv", "depthwise_conv2d"):
        _, _, batch, inputs, height, width, outputs, groups, kernel, padding, stride, dilation = _integers(words)
        sides = [(n + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1 for n in (height, width)]
        result = (batch, outputs, *sides)
        weight = (outputs, inputs // groups, kernel, kernel)
        return paddle.conv2d((batch, inputs, height, width), weight, result, padding, stride, dilation, False)
    if op in ("pooling", "pool2d"):
        is_global, batch, channels, height, width, kernel, padding, stride, rounds_up, kind = _integers(words)
        stride = max(stride, is_global)
        sizes = ((n + 2 * padding - kernel + rounds_up * (stride - 1)) // stride + 1 for n in (height, width))
        return paddle.pool2d(
            (batch, channels, height, width), (batch, channels, *sizes), kernel, stride, bool(is_global), kind == 1
        )
    if op not in paddle.SAME_SHAPE and not re.match("eltwise|elementwise|activation", op):
        return None
    if len(words) != 4 + (op in ("softmax", "batch_norm")):
        raise ValueError
    shape = list(_integers(words[-4:]))
    if op.startswith(("eltwise", "elementwise")):
        return paddle.elementwise(op, shape, shape)
    settings = {"axis": int(words[0])} if op == "softmax" else {}
    return paddle.node(paddle.SAME_SHAPE.get(op, "Relu"), [shape], [shape], 4, "", **settings)


def _integers(words: list[str]) -> Iterator[int]:
    for word in words:
        value = float({"true": "1", "false": "0"}.get(word.lower(), word))
        if not value.is_integer() or value < -1:
            raise ValueError
        yield abs(int(value))  # A batch of -1 is 1.
