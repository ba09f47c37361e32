"""An engine that records a round, keeping its loops as loops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework.compiler.failures import Untraceable
from obo_framework.compiler.recording import (
    Block,
    HostCall,
    Loop,
    Recording,
    Spec,
    Statement,
    source,
)
from obo_framework.compiler.tape import Tape, is_tracked
from obo_framework.distributed import Team
from obo_framework.engine import Engine, HostState
from obo_framework.trees import take_apart

#: Up to this many input entries, calls cost more than arithmetic, so loops are written out...
_SMALL_INPUTS = 20_000
#: ...while a stretch stays below this many operations, to bound the time spent compiling.
_UNROLLED_OPERATIONS = 1_200

_AUX = (Tensor, str, bytes, int, float, type(None))
_NO_TAPE = "ITD differentiates through a loop whose length is not known in advance"


def _tracked(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The tensors and host states in a pytree, and a function that puts others in their place."""
    leaves, build = take_apart(tree)
    gaps = [at for at, leaf in enumerate(leaves) if is_tracked(leaf)]
    others = [None if is_tracked(leaf) else leaf for leaf in leaves]

    def rebuild(values: Sequence[Any]) -> Any:
        filled = others.copy()
        for at, value in zip(gaps, values, strict=True):
            filled[at] = value
        return build(filled)

    return [leaves[at] for at in gaps], rebuild


def _standard(value: Any) -> Any:
    """A tensor copied into the standard memory layout. Anything else is returned as it is."""
    if isinstance(value, Tensor):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value


def fresh(value: Any) -> Any:
    """An equal value with its own identity."""
    return HostState(value) if isinstance(value, HostState) else _standard(value)


def outline(tree: Any) -> Any:
    """What must stay the same for a recording to serve again."""
    leaves, structure = pytree.tree_flatten(tree)
    if not all(leaf is None or is_tracked(leaf) for leaf in leaves):
        raise Untraceable("a part keeps something other than tensors in its state")
    return structure, [(a.shape, a.dtype) if isinstance(a, Tensor) else type(a) for a in leaves]


class Recorder(Engine):
    """Records what runs while its ``tape`` is entered.

    Args:
        entries: The size of the inputs, without a window's older batches.
    """

    def __init__(
        self,
        team: Team | None,
        device: torch.device,
        inputs: Sequence[Any],
        *,
        entries: int,
        stacks: bool,
    ) -> None:
        super().__init__(team)
        self.tape = Tape(Block((), frozenset()), device)
        self._statements: list[Statement] = [self.tape.block]
        self.inputs = [self.tape.source(value) for value in inputs]
        self.tape.forbid(value for value in inputs if isinstance(value, Tensor))
        self.stacks = stacks
        #: How many operations came before the last boundary.
        self._stretch_start = 0
        # Writing a loop out saves evaluations, and ranks with unequal batches must make the same.
        self._small = not team and entries <= _SMALL_INPUTS

    def finish(self, results: Sequence[Any]) -> Recording:
        """End the recording. Call it with the tape still entered."""
        tape = self.tape
        result = tape.use(
            r if isinstance(r, Tensor) and tape.node(r).target is source else _standard(r)
            for r in results
        )
        self._end_block()
        return Recording(tape.graph, self._statements, self.inputs, tape.constants, result)

    def repeat[C](
        self, count: Any, body: Callable[[C], C], carry: C, *, peel: bool = False, roll: bool = True
    ) -> C:
        known = not isinstance(count, Tensor)
        if known and (count <= 1 or not roll):
            return super().repeat(count, body, carry)
        if not roll:
            raise Untraceable(_NO_TAPE)
        if peel or (known and self._small):
            before = len(self.tape.graph.nodes)
            carry, count = body(carry), count - 1
            after = len(self.tape.graph.nodes)
            written_out = after - self._stretch_start + (after - before) * count if known else 0
            # A body with boundaries in it would gain nothing: it is several calls either way.
            unbroken = self._stretch_start <= before
            if known and self._small and unbroken and written_out <= _UNROLLED_OPERATIONS:
                return super().repeat(count, body, carry)
        return self._roll(count, None, lambda carry, _: body(carry), carry)

    def until[C, T](
        self,
        cap: Any,
        test: Callable[[C], tuple[Tensor, T]],
        body: Callable[[C, T], C],
        carry: C,
        *,
        name: str,
        roll: bool = True,
    ) -> C:
        if not roll:
            raise Untraceable(_NO_TAPE)
        return self._roll(cap, test, body, carry, name)

    def when[C](self, condition: Tensor, action: Callable[[C], C], carry: C) -> C:
        return self._roll(condition, None, lambda carry, _: action(carry), carry, is_branch=True)

    def _roll[C](
        self,
        count: Any,
        test: Callable[[C], tuple[Tensor, Any]] | None,
        body: Callable[[C, Any], C],
        carry: C,
        name: str = "",
        *,
        is_branch: bool = False,
    ) -> C:
        tape, outer, statements = self.tape, self.tape.block, self._statements
        values, rebuild = _tracked(carry)
        start = tape.use([count, *map(_standard, values)])
        self._end_block()
        statements[-1] = loop = Loop([outer], start, name, is_branch)
        self._enter(loop.test, Block((*outer.loops, loop), outer.bodies))
        values = self._stand_ins(values)
        loop.carry = [tape.source(value) for value in values]
        inside, handed = rebuild(values), None
        if test:
            done, handed = test(inside)
            loop.done = tape.use([done])
        self._end_block()
        self._enter(loop.body, Block((*outer.loops, loop), outer.bodies | {loop}))
        following = body(inside, handed)
        if outline(following) != outline(inside):
            raise Untraceable("a loop changes the structure, shapes or dtypes of what it carries")
        loop.end = tape.use(map(_standard, _tracked(following)[0]))
        self._end_block()
        self._enter(statements, Block(outer.loops, outer.bodies))
        if test is None:
            # New objects, or the oracle would take the body's results for those at the last point.
            values = self._stand_ins(values)
            for value, node in zip(values, loop.carry, strict=True):
                tape.bind(value, node)
        return rebuild(values)  # type: ignore[no-any-return]

    def _stand_ins(self, values: Sequence[Any]) -> list[Any]:
        with self.tape.paused():
            return [fresh(value) for value in values]

    def on_host[T](self, function: Callable[..., T], *arguments: Any) -> T:
        with self.tape.paused():
            example = function(*arguments)
        return self._host_call(function, arguments, example)

    def collective(self, exchange: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        # The other ranks may not be recording, so nothing is exchanged now.
        return self._host_call(exchange, (tensor,), tensor)

    def _host_call[T](self, function: Callable[..., T], arguments: Any, example: T) -> T:
        values, rebuild_arguments = _tracked(arguments)
        results, rebuild_result = _tracked(example)

        def call(values: list[Any]) -> list[Any]:
            returned = filter(is_tracked, pytree.tree_leaves(function(*rebuild_arguments(values))))
            return [r.contiguous() if isinstance(r, Tensor) else r for r in returned]

        handed = self.tape.use(values)
        self._end_block()
        results = self._stand_ins(results)
        self._statements.append(HostCall(call, handed, [self.tape.source(r) for r in results]))
        self._next_block()
        return rebuild_result(results)  # type: ignore[no-any-return]

    def call_loss[T](self, function: Callable[..., T], *arguments: Any) -> T:
        self.tape.in_loss = True
        try:
            return function(*arguments)
        finally:
            self.tape.in_loss = False

    def run_eagerly(self, reason: str) -> None:
        raise Untraceable(reason)

    def boundary(self) -> None:
        self._stretch_start = len(self.tape.graph.nodes)
        self._end_block()
        self._next_block()

    def factor(self, number: float, like: Tensor) -> Any:
        with self.tape.paused():
            constant = like.new_full((), number)
        self.tape.constant(constant)
        return constant

    def _next_block(self) -> None:
        self._enter(self._statements, Block(self.tape.block.loops, self.tape.block.bodies))

    def _enter(self, statements: list[Statement], block: Block) -> None:
        self._statements, self.tape.block = statements, block
        statements.append(block)

    def _end_block(self) -> None:
        """Move the ledger's entries to the block, which will add them whenever it runs."""
        block, ledger = self.tape.block, self.ledger
        if ledger.names:
            # Adding zero makes the pieces temporaries, which cost nothing to set up at each call.
            block.readings = self.tape.use([ledger.stacked() + 0])
        if ledger.kept:
            if not all(isinstance(leaf, _AUX) for leaf in pytree.tree_leaves(ledger.kept)):
                raise Untraceable("a loss's aux holds more than tensors, numbers and strings")
            values, rebuild = _tracked(ledger.kept)
            block.kept = self.tape.use(values), rebuild
            block.kept_specs = [Spec.of(v) if isinstance(v, Tensor) else None for v in values]
        block.counts, block.names = ledger.counts, ledger.names
        ledger.counts, ledger.names, ledger.values, ledger.kept = {}, [], [], {}
