"""The server's budget of memory, of which each request reserves what it will take. Only the event loop calls this."""

import asyncio

from modelport.runtime.server.limits import Refused

# The last eighth is kept for small requests, so that large ones cannot shut them out.
_LARGE_SHARE, _SMALL_SHARE = 7 / 8, 1 / 64
_SECONDS_BETWEEN_TRIES, _MOST_SECONDS_TO_WAIT = 0.02, 600


class MemoryBudget:
    def __init__(self, total: int) -> None:
        self.total, self.reserved = total, 0
        self.most = int(total * _LARGE_SHARE)  # Of one request.


class Reservation:
    """A part of the budget, until it is resized to nothing."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self.size = budget, 0

    def try_resize(self, size: int, share: float = 1) -> bool:
        """It grows only while the budget is then no fuller than `share`."""
        budget = self._budget
        room = min(budget.total * share, budget.total if size <= budget.total * _SMALL_SHARE else budget.most)
        if size > self.size and budget.reserved + size - self.size > room:
            return False
        budget.reserved += size - self.size
        self.size = size
        return True

    def resize(self, size: int) -> None:
        """Or refuse the request at once."""
        check_possible(size, self._budget)
        if not self.try_resize(size):
            raise _busy()

    async def wait_for(self, size: int) -> None:
        for _ in range(round(_MOST_SECONDS_TO_WAIT / _SECONDS_BETWEEN_TRIES)):
            if self.try_resize(size):
                return
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
        raise _busy()


def check_possible(size: int, budget: MemoryBudget) -> None:
    if size > budget.most:
        raise Refused(
            413,
            f"The request would take {size / 1e6:,.0f} MB of memory, and one may take {budget.most / 1e6:,.0f}. "
            "Send less at a time, or raise the server's --memory-mb.",
            "request_too_large",
        )


def _busy() -> Refused:
    return Refused(429, "Other requests hold the memory that this one needs. Try again soon.")
