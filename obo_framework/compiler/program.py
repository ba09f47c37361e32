"""Run a recording: compiled segments, with loops and host calls in Python between them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from obo_framework.compiler.kernels import Kernels
from obo_framework.compiler.recording import (
    Block,
    HostCall,
    Loop,
    Recording,
    Spec,
    Statement,
    is_random,
)
from obo_framework.compiler.segments import Segment, cut
from obo_framework.compiler.torch_private import Kernel
from obo_framework.engine import Engine

#: Each value of a running program has a fixed place in one list.
type Values = list[Any]
type Action = Callable[[Values, Engine], None]


class Program:
    """A recording, ready to be called with new inputs."""

    def __init__(self, recording: Recording, kernels: Kernels) -> None:
        self.is_random = any(map(is_random, recording.operations()))
        self._relayout = recording.allows_relayout()
        self._kernels, self._segments = kernels, cut(recording)
        self._places: dict[fx.Node, int] = {}
        self._blank: Values = []
        self._inputs = self._allot(recording.inputs)
        self._blank[self._allot(list(recording.constants))] = recording.constants.values()
        self._run = self._sequence(recording.statements)
        self._results = self._places_of(recording.result.args)

    def run(self, inputs: Values, engine: Engine) -> Values:
        values = self._blank.copy()
        values[self._inputs] = inputs
        self._run(values, engine)
        return [values[at] for at in self._results]

    def _allot(self, nodes: Sequence[fx.Node]) -> slice:
        start = len(self._blank)
        self._places.update((node, at) for at, node in enumerate(nodes, start))
        self._blank += [None] * len(nodes)
        return slice(start, len(self._blank))

    def _places_of(self, arguments: Sequence[Any]) -> list[int]:
        places = []
        for argument in arguments:
            if isinstance(argument, fx.Node):
                places.append(self._places[argument])
            else:
                places.append(len(self._blank))
                self._blank.append(argument)
        return places

    def _sequence(self, statements: Sequence[Statement]) -> Action:
        actions: list[Action] = []
        for statement in statements:
            if isinstance(statement, Block):
                actions += self._block(statement)
            elif isinstance(statement, Loop):
                actions += [action for block in statement.before for action in self._block(block)]
                actions.append(self._loop(statement))
            else:
                actions.append(self._host_call(statement))

        def run(values: Values, engine: Engine) -> None:
            for action in actions:
                action(values, engine)

        return run

    def _block(self, block: Block) -> list[Action]:
        actions = [self._segment(self._segments[block])] if block in self._segments else []
        if block.counts or block.readings or block.kept:
            actions.append(self._entries(block))
        return actions

    def _segment(self, segment: Segment) -> Action:
        inputs, outputs = self._places_of(segment.inputs), self._allot(segment.outputs)
        kernel: Kernel | None = None

        def run(values: Values, engine: Engine) -> None:
            nonlocal kernel
            arguments = [values[at] for at in inputs]
            # Compiled only now, because earlier segments choose the layouts of their results.
            if kernel is None:
                kernel = self._kernels.get(segment.function, arguments, relayout=self._relayout)
            values[outputs] = kernel(arguments)

        return run

    def _entries(self, block: Block) -> Action:
        readings = self._places_of(block.readings.args) if block.readings else []
        nodes: Any = block.kept[0].args if block.kept else ()
        kept = list(zip(self._places_of(nodes), block.kept_specs, strict=True))

        def run(values: Values, engine: Engine) -> None:
            ledger = engine.ledger
            if ledger.counts:
                for name, amount in block.counts.items():
                    ledger.count(name, amount)
            else:
                ledger.counts = block.counts.copy()
            if readings:
                ledger.names += block.names
                ledger.values.append(values[readings[0]])
            if block.kept:
                ledger.kept |= block.kept[1]([_laid_out(values[at], spec) for at, spec in kept])

        return run

    def _host_call(self, call: HostCall) -> Action:
        self.is_random = True  # Plain Python may draw, and must do so from the round's seed.
        arguments, results = self._places_of(call.arguments.args), self._allot(call.results)

        def run(values: Values, engine: Engine) -> None:
            values[results] = call.function([values[at] for at in arguments])

        return run

    def _loop(self, loop: Loop) -> Action:
        assert loop.end is not None
        count, *first = self._places_of(loop.start.args)
        carry = self._allot(loop.carry)
        run_test = self._sequence(loop.test)
        done = self._places_of(loop.done.args) if loop.done else []
        run_body, following = self._sequence(loop.body), self._places_of(loop.end.args)

        def run(values: Values, engine: Engine) -> None:
            def test(_: None) -> tuple[Any, None]:
                run_test(values, engine)
                return values[done[0]], None

            def body(*_: None) -> None:
                run_body(values, engine)
                values[carry] = [values[at] for at in following]

            values[carry] = [values[at] for at in first]
            if done:
                engine.until(values[count], test, body, None, name=loop.name)
            else:
                engine.repeat(values[count], body, None)

        return run


def _laid_out(value: Any, spec: Spec | None) -> Any:
    """A tensor that the user gets has the strides that the loss gave it."""
    if spec is None or value.stride() == spec.stride or 0 in spec.stride:
        return value
    return spec.blank().copy_(value)
