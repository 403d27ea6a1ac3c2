"""Generations in the scheduler. They join and leave the model's batch at any step, and prompts are read in between."""

import asyncio
import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, Self

from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.generation.continuous import MOST_ROWS, Continuation, step_together
from modelport.runtime.generation.loop import Generation
from modelport.runtime.media.content import hiding
from modelport.runtime.server.costs import CHARACTERS_PER_TOKEN, TOKENIZER_BYTES
from modelport.runtime.server.memory import Reservation, check_possible
from modelport.runtime.server.scheduler import Account, Work
from modelport.runtime.server.ticket import TICKET
from modelport.runtime.server.uploads import save_images
from modelport.runtime.tasks.image_chat import without_images
from modelport.runtime.tasks.kinds.context import Answer, TaskContext
from modelport.runtime.tasks.kinds.generate import Prompt, answer_of, begin, read_prompt
from modelport.runtime.tasks.texts import count_characters

_CHUNK = 64  # Tokens of a prompt in one slice.
_GROWTH = 256  # Tokens for which a sequence reserves memory at a time.
_MOST_ROWS = MOST_ROWS // 2  # Of one request at a time.
_SPARE_SHARE = 1 / 2  # A request runs more than one sequence only while the budget is no fuller than this.
_TEXT_BYTES = 16  # For each token of a prompt or of an answer, and each character that is yet to be tokenized.
_GRAMMAR_BYTES = 16 << 20
_IMAGE_BYTES_PER_TOKEN = 1 << 20  # Tiling so many takes about as long as a model's token.


class Writer(Protocol):
    """What a route does with one sequence. The scheduler's threads call it."""

    @property
    def prompt(self) -> Prompt: ...

    def begin(self) -> Generation: ...

    def after_step(self, generation: Generation) -> bool:
        """Returns whether the sequence is over."""


class _Sequence(Work):
    """Its result is whether it is over. If not, it has reached the `length` for which it has memory."""

    most_joined = MOST_ROWS

    def __init__(
        self, account: Account, writer: Writer, generation: Generation, length: int, note_size: Callable[[float], None]
    ) -> None:
        super().__init__(account, 0, generation.state.options.rows)
        self._writer, self._generation, self._length, self._note_size = writer, generation, length, note_size

    def rank(self) -> tuple[float, ...]:
        """A request's own prompts go before its steps, so that all of them soon share those."""
        time, *rest = super().rank()
        return time, self._generation.has_begun, *rest

    def run(self, batch: Sequence[Self]) -> None:
        generation = self._generation
        if self.key is not None:
            self._step_together(batch)
        elif generation.is_done:
            self._go_on()
        elif not isinstance(generation, Continuation):
            generation.step()
            self._go_on()
        elif generation.read(_CHUNK):
            self._go_on()
        self._note_size(sum(each.size for each in batch))

    def _step_together(self, batch: Sequence[Self]) -> None:
        generations = [each._generation for each in batch if isinstance(each._generation, Continuation)]
        for work, scores in zip(batch, step_together(generations), strict=True):
            try:
                work._generation.choose(scores)
                work._go_on()
            except Exception as error:
                work.fail(error)

    def _go_on(self) -> None:
        generation = self._generation
        is_over = self._writer.after_step(generation)
        self.key = generation.batch_key if isinstance(generation, Continuation) else None
        if is_over or generation.tokens.shape[1] >= self._length:
            self.result.set_result(is_over)


async def read_prompts(
    context: TaskContext, items: Sequence[Any], options: Mapping[str, Any], is_reply: bool
) -> list[Prompt]:
    ticket, prompts = TICKET.get(), list[Prompt]()
    sizes = await ticket.read(lambda: [count_characters(without_images(item)) for item in (*items, options)])
    ticket.reserve(TOKENIZER_BYTES * max(sizes) + _TEXT_BYTES * sum(sizes))
    saved, image_bytes = items, 0
    if context.record.tiling:
        saved, image_bytes = await ticket.run(functools.partial(save_images, context, items, ticket.folder()))
        ticket.reserve(image_bytes)

    def read() -> None:
        for item, own in zip(items, saved, strict=True):
            check_wanted()
            prompts.append(dataclasses.replace(read_prompt(context, own, options, is_reply), item=item))

    with hiding(ticket.folder()) if image_bytes else contextlib.nullcontext():
        await ticket.run(read, sum(sizes) // CHARACTERS_PER_TOKEN // _CHUNK + image_bytes // _IMAGE_BYTES_PER_TOKEN)
    return prompts


class Sequences:
    """Admits one request's sequences, and runs them."""

    def __init__(self, context: TaskContext, note_size: Callable[[float], None]) -> None:
        self._generator, self._note_size = context.generator, note_size
        self._ticket = TICKET.get()
        self._first = self._ticket.new_reservation()

    def admit(self, prompts: Sequence[Prompt], copies: int = 1, token_bytes: int = 0) -> list[Prompt]:
        """Reserve memory for the answers, and for the first sequence. A chat with no limit may get the budget's."""
        token_bytes = copies * (token_bytes + _TEXT_BYTES)
        prompts = [self._within_budget(each, token_bytes) if each.is_open else each for each in prompts]
        self._ticket.reserve(token_bytes * sum(each.options.rows * each.new_tokens for each in prompts))
        largest = max(prompts, key=lambda each: each.longest)
        check_possible(self._ticket.reserved + self._bytes(largest, largest.longest), self._ticket.budget)
        if self._generator.is_invariant:  # Other models gain nothing from more at once, so theirs wait for room.
            self._first.resize(self._bytes(prompts[0], self._first_length(prompts[0])))
        return prompts

    def _within_budget(self, prompt: Prompt, token_bytes: int) -> Prompt:
        def bytes_for(count: int) -> int:
            return count * token_bytes + self._bytes(prompt, prompt.longest - prompt.new_tokens + count)

        room = self._ticket.budget.most - self._ticket.reserved
        count = bisect.bisect_right(range(1, prompt.new_tokens + 1), room, key=bytes_for)
        if count in (0, prompt.new_tokens):
            return prompt
        options = prompt.options.model_copy(update={"max_new_tokens": count})
        longest = prompt.longest - prompt.new_tokens + count
        return dataclasses.replace(prompt, options=options, longest=longest, new_tokens=count)

    def _bytes(self, prompt: Prompt, length: int) -> int:
        grammar = _GRAMMAR_BYTES * (prompt.schema is not None)
        return grammar + self._generator.count_bytes(prompt.options.rows, prompt.length, length)

    def _first_length(self, prompt: Prompt) -> int:
        """One that could not give its memory back, and later go on the same way, reserves all at once."""
        can_grow = self._generator.can_read_again and prompt.options.rows == 1
        return min(prompt.longest, prompt.length + _GROWTH) if can_grow else prompt.longest

    async def run(self, writers: Sequence[Writer]) -> None:
        """The first lane always has a sequence. Others have one while there is memory to spare."""
        waiting = list(reversed(writers))

        async def lane(memory: Reservation) -> None:
            while waiting:
                size = self._bytes(waiting[-1].prompt, self._first_length(waiting[-1].prompt))
                if memory is not self._first and not memory.try_resize(size, _SPARE_SHARE):
                    break
                await self._run_one(waiting.pop(), memory)
            memory.resize(0)

        count = min(len(writers), _MOST_ROWS // writers[0].prompt.options.rows)
        memories = [self._first, *(self._ticket.new_reservation() for _ in range(count - 1))]
        await _all_or_none(map(lane, memories))

    async def _run_one(self, writer: Writer, memory: Reservation) -> None:
        ticket, prompt = self._ticket, writer.prompt
        length = self._first_length(prompt)
        if not memory.try_resize(size := self._bytes(prompt, length)):
            memory.resize(0)
            await memory.wait_for(size)
        generation = await ticket.run(writer.begin, 0)
        while True:
            # One that has all its memory is not stopped at its last token.
            most = length + (length == prompt.longest)
            if await ticket.submit(_Sequence(ticket.account, writer, generation, most, self._note_size)):
                return
            length = min(prompt.longest, length + _GROWTH)
            if not memory.try_resize(self._bytes(prompt, length)):
                # Were all to wait with what they hold, none would end. It comes back with room for all its text.
                assert isinstance(generation, Continuation)
                await ticket.run(generation.forget, 0)
                memory.resize(0)
                await memory.wait_for(self._bytes(prompt, length := prompt.longest))


async def _all_or_none(coroutines: Iterable[Awaitable[None]]) -> None:
    tasks = [asyncio.ensure_future(each) for each in coroutines]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@dataclasses.dataclass
class _AnswerWriter:
    context: TaskContext
    prompt: Prompt
    answer: Answer = dataclasses.field(init=False)

    def begin(self) -> Generation:
        return begin(self.context, self.prompt)

    def after_step(self, generation: Generation) -> bool:
        if generation.is_done:
            self.answer = answer_of(self.context, self.prompt, generation)
        return bool(generation.is_done)


async def answer_prompts(
    context: TaskContext, items: Sequence[Any], options: Mapping[str, Any], note_size: Callable[[float], None]
) -> list[Answer]:
    """What `predict` gives for a language model."""
    if not items:
        return []
    sequences = Sequences(context, note_size)
    prompts = sequences.admit(await read_prompts(context, items, options, is_reply=False))
    TICKET.get().reserve(_TEXT_BYTES * sum(each.options.rows * each.length for each in prompts))
    writers = [_AnswerWriter(context, prompt) for prompt in prompts]
    await sequences.run(writers)
    return [each.answer for each in writers]
