"""Send a call that lies outside an artifact's domain to the bundle's exact artifact, or refuse it."""

import dataclasses

from modelport.runtime.bundle.manifest import ArtifactRecord, Manifest
from modelport.runtime.core.domain import domain_of, narrowness
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.model.runners import Runners


class Router:
    """Routes the calls of one entry."""

    def __init__(self, runners: Runners, entry: str, signature: Signature) -> None:
        self._runners, self._signature = runners, signature
        self._own = domain_of(runners.record.options, entry)
        self._other = domain_of(runners.fallback_record.options, entry) if runners.fallback_record else None
        self.peaks = {*self._own.peaks, *(self._other.peaks if self._other else ())}  # The inputs whose values count.

    def admitting(self, inputs: Tensors) -> Signature:
        """The signature, but for the empty axes of these inputs, if one of the artifacts takes them."""
        signature = self._signature
        empty = {
            axis
            for spec in signature.inputs
            for axis, size in zip(spec.shape, inputs[spec.name].shape, strict=False)
            if not size and isinstance(axis, str) and signature.axes[axis].min
        }
        if not empty or tuple(sorted(empty)) not in (*self._own.empty, *(self._other.empty if self._other else ())):
            return signature
        axes = {name: dataclasses.replace(axis, min=0) for name, axis in signature.axes.items() if name in empty}
        return dataclasses.replace(signature, axes=signature.axes | axes)

    def has_sizes(self, inputs: Tensors) -> bool:
        return not self._own.excludes_sizes(inputs, self._signature)

    def choose(self, inputs: Tensors, has_sizes: bool) -> Runners:
        reason = self._own.excludes_values(inputs) if has_sizes else self._own.excludes_sizes(inputs, self._signature)
        if reason is None:
            return self._runners
        if self._other and self._other.holds(inputs, self._signature):
            return self._runners.fallback()
        raise InputError(
            f"{self._runners.record.name} would be wrong on these inputs: {reason}. "
            "Build the bundle again with a sample like them."
        )


def wider_artifact(manifest: Manifest, record: ArtifactRecord) -> ArtifactRecord | None:
    """The exact artifact, if it takes inputs that this one does not."""
    exact = next(each for each in manifest.artifacts if each.name == (manifest.fallback or manifest.default))
    is_exact = (exact.precision, exact.status) == ("fp32", "verified")
    return exact if is_exact and narrowness(exact.options) < narrowness(record.options) else None
