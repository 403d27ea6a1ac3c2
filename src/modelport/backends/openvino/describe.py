"""What an OpenVINO IR holds. It is read as XML, so OpenVINO need not be installed."""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from modelport.build.core.contents import Contents
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.signature import Signature, TensorSpec


def read(path: Path) -> Contents:
    try:
        layers = ElementTree.parse(path).getroot().findall("./layers/layer")
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is truncated or not OpenVINO IR ({first_line(error)}). Export it again.") from None
    if not layers:
        raise InputError(f"{path} is not OpenVINO IR: it has no layers.")

    def specs(kind: str) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(
                layer.get("output_names") or layer.get("name", ""),
                port.get("precision", "").lower(),
                tuple("?" if dim.text == "-1" else int(dim.text or 0) for dim in port.findall("dim")),
            )
            for layer in layers
            if layer.get("type") == kind
            for port in layer.findall("./*/port")
        )

    operators = Counter(
        kind for layer in layers if (kind := layer.get("type", "")) not in ("Parameter", "Result", "Const")
    )
    signature = Signature(specs("Parameter"), specs("Result"))
    return Contents("OpenVINO IR", {"forward": signature}, operators, (path, path.with_suffix(".bin")))
