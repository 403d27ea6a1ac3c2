"""Reserve a node's cores and GPUs for a job: all of them, or those that other work leaves free.

Ray keeps a task waiting without a word for as long as its resources are held. A placement group tells whether it got
them, so a job is sent only once its group is in place.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_SETTLE_SECONDS = 3.0  # Ray takes a moment to show what has just been released.
_ANSWER_SECONDS = 10.0


@dataclass(frozen=True)
class Reservation:
    node: str
    cores: int
    gpus: int
    group: Any
    warnings: tuple[str, ...]

    def task_options(self) -> dict[str, Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        place = PlacementGroupSchedulingStrategy(self.group)
        return {"num_cpus": self.cores, "num_gpus": self.gpus, "scheduling_strategy": place}


class Reservations:
    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._idle_since: dict[str, float] = {}

    def offered(self, nodes: list[Any]) -> Iterator[Reservation]:
        """Each is reserved only when it is asked for. A shared node is offered after a wait for all of it."""
        available = self._available() if nodes else {}
        for node in nodes:
            name, whole = node["NodeID"], _whole_units(node["Resources"])
            free = _whole_units(available.get(name, {}))
            idle_seconds = time.monotonic() - self._idle_since.setdefault(name, time.monotonic())
            is_worth_taking = free == whole or (free["CPU"] >= 1 and idle_seconds > _SETTLE_SECONDS)
            if is_worth_taking and (reservation := self._reserve(name, free, whole)):
                yield reservation

    def release(self, reservation: Reservation) -> None:
        self._idle_since[reservation.node] = time.monotonic()
        self._ray.util.remove_placement_group(reservation.group)

    def _reserve(self, node: str, free: dict[str, int], whole: dict[str, int]) -> Reservation | None:
        wanted = {kind: count for kind, count in free.items() if count}
        group = self._ray.util.placement_group([wanted], bundle_label_selector=[{"ray.io/node-id": node}])
        if not group.wait(_SETTLE_SECONDS):  # Other work was quicker.
            self._ray.util.remove_placement_group(group)
            return None
        warnings = tuple(
            f"Other work held {whole[kind] - count} of the node's {whole[kind]} {kind}s, so the job had {count}."
            for kind, count in free.items()
            if count < whole[kind]
        )
        return Reservation(node, free["CPU"], free["GPU"], group, warnings)

    def _available(self) -> Any:
        """By node. A ray:// client cannot ask for that itself."""
        from ray._private.state import available_resources_per_node
        from ray.util.client import ray as client

        if not client.is_connected():
            return available_resources_per_node()
        asked = self._ray.remote(num_cpus=0)(lambda: available_resources_per_node()).remote()
        try:
            return self._ray.get(asked, timeout=_ANSWER_SECONDS)
        except self._ray.exceptions.RayError:
            return {}


def _whole_units(resources: dict[str, float]) -> dict[str, int]:
    return {kind: int(resources.get(kind, 0)) for kind in ("CPU", "GPU")}
