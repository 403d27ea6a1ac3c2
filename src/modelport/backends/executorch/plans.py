"""The ExecuTorch candidates. They are for phones, so `optimize` tries them only if it is asked to."""

import functools
from collections.abc import Iterator
from typing import Any

from modelport.backends.tensorrt.sizes import choose_profile
from modelport.build.core.plan import Move, Plan, ending, exact_plan
from modelport.build.search.planner import Planner
from modelport.runtime.core.size_ranges import SizeRanges

_FORMAT = "executorch"
# The first that passes is taken.
_INT8_RECIPES: tuple[dict[str, Any], ...] = ({"static": True}, {}, {"in_float": 0.35})


class ExecuTorchPlanner(Planner):
    @functools.cached_property
    def _profile(self) -> dict[str, SizeRanges]:
        """A program's memory is laid out ahead, so every axis needs a largest size."""
        most = self.situation.request.max_batch_size
        return {entry.name: choose_profile(entry, most).sizes for entry in self.situation.entries}

    def search_plans(self) -> Iterator[Plan]:
        if _FORMAT in self.situation.request.formats:
            yield from (self.export_plan(_FORMAT, precision) for precision in ("fp32", "int8"))

    def export_plan(self, format: str, precision: str) -> Plan:
        options = {"profile": self._profile}
        endings = ending("executorch", **options)
        if precision == "int8":
            endings = tuple((Move("executorch-int8", options | recipe),) for recipe in _INT8_RECIPES)
        return Plan(f"{format}-{precision}", format, precision, (exact_plan("pt2"),), endings, options)
