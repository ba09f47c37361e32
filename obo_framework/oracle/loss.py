"""Weighted sums of the user's losses, and their derivatives."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from obo_framework.oracle.layers import full_float32
from obo_framework.oracle.stack import Stack, can_stack
from obo_framework.oracle.term import Evaluation, Term
from obo_framework.oracle.widening import Widened
from obo_framework.randomness import reseed
from obo_framework.vectors import Vector, same


@attrs.define(eq=False)
class _Known:
    """What has been computed at the latest point."""

    x: Vector
    y: Vector
    value: Tensor | None = None
    in_x: Vector | None = None
    in_y: Vector | None = None
    linearization: Linearization | None = None


class Loss:
    """A weighted sum of the user's losses on some batches, plus a linear function.

    Losses can be added and scaled. Each remembers its results at the latest point, so parts ask
    for what they need without arranging to share it.
    """

    def __init__(
        self,
        terms: Sequence[tuple[float, Term]],
        tilts: Sequence[tuple[Vector, Vector]] = (),
    ) -> None:
        self._terms, self._tilts = terms, tilts
        self._engine = terms[0][1].scene.engine
        self._batches = sum(len(term.names) for _, term in terms)
        self._known: _Known | None = None

    def __add__(self, other: Loss) -> Loss:
        return Loss([*self._terms, *other._terms], [*self._tilts, *other._tilts])

    def __rmul__(self, factor: float) -> Loss:
        terms = [(factor * weight, term) for weight, term in self._terms]
        return Loss(terms, [(factor * in_x, factor * in_y) for in_x, in_y in self._tilts])

    def tilted(self, in_x: Vector, in_y: Vector) -> Loss:
        """This loss plus ``in_x @ x + in_y @ y``."""
        return Loss(self._terms, [*self._tilts, (in_x, in_y)])

    def _stacked(self) -> Loss:
        """The same loss as one term, if the engine wants that and the terms allow it."""
        if self._engine.stacks and can_stack([term for _, term in self._terms]):
            return Loss([(1.0, Stack(self._terms))], self._tilts)
        return self

    def value(self, x: Vector, y: Vector) -> Tensor:
        """The loss at a point."""
        known = self._at(x, y)
        if known.value is None:
            self._evaluate(known, lambda evaluation: [], track_x=False)
        return self._tilted_value(known)

    def trial_value(self, x: Vector, y: Vector) -> Tensor:
        """The loss at a point that may be rejected. It is neither remembered nor reported."""
        known = _Known(x, y)
        self._evaluate(known, lambda evaluation: [], track_x=False, noted=False)
        return self._tilted_value(known)

    def _tilted_value(self, known: _Known) -> Tensor:
        assert known.value is not None
        return sum((in_x @ known.x + in_y @ known.y for in_x, in_y in self._tilts), known.value)

    def slope(self, x: Vector, y: Vector) -> Vector:
        """The gradient in y."""
        known = self._at(x, y)
        if known.in_y is None:
            (in_y,) = self._evaluate(
                known, lambda e: e.differentiate(e.value, [e.y]), y, track_x=False
            )
            known.in_y = self._tilt(in_y, 1)
        return known.in_y

    def gradient(self, x: Vector, y: Vector) -> tuple[Vector, Vector]:
        """The gradients in x and in y."""
        known = self._at(x, y)
        if known.in_x is None or known.in_y is None:
            in_x, in_y = self._evaluate(known, lambda e: e.differentiate(e.value, [e.x, e.y]), x, y)
            known.in_x, known.in_y = self._tilt(in_x, 0), self._tilt(in_y, 1)
        return known.in_x, known.in_y

    def gradient_change(self, x: Vector, start: Vector, end: Vector) -> Vector:
        """The gradient in x at ``end``, less that at ``start``, which is evaluated last.

        Such a difference gets magnified. So both evaluations draw the same random numbers, and
        neither uses half precision or TF32.
        """
        scene, engine, device = self._terms[0][1].scene, self._engine, x.device

        def restart(seed: Tensor, after: Tensor) -> Tensor:
            reseed(int(seed), device)
            return seed.clone()

        is_narrow = scene.autocast or scene.x.is_narrow or scene.y.is_narrow
        seed = engine.on_host(lambda: torch.randint(2**31, (), device="cpu"))
        with (
            full_float32(device) as was_reduced,
            Widened(torch.float32) if is_narrow else contextlib.nullcontext(),
        ):
            if was_reduced:
                engine.run_eagerly("a difference of gradients needs TF32 turned off")
            engine.on_host(restart, seed, x)
            at_end, _ = self.gradient(x, end)
            engine.on_host(restart, seed, at_end)
            return at_end - self.gradient(x, start)[0]

    def linearize(self, x: Vector, y: Vector) -> Linearization:
        """The gradient in y, ready for any number of products with its derivatives."""
        known = self._at(x, y)
        if known.linearization is None:
            graphs = []

            def differentiate(evaluation: Evaluation) -> list[Vector]:
                (slope,) = evaluation.differentiate(
                    evaluation.value, [evaluation.y], create_graph=True
                )
                graphs.append((evaluation, slope))
                return [slope.detach()]

            known.in_y = self._tilt(self._evaluate(known, differentiate, y)[0], 1)
            # A copy without this memory, so that no cycle keeps the graphs alive after the round.
            known.linearization = Linearization(known.in_y, Loss(self._terms), graphs)
        return known.linearization

    def known_slope(self, x: Vector, y: Vector) -> Vector | None:
        """The gradient in y, if it can be had for free."""
        known = self._known
        return known.in_y if known and same(known.y, y) and same(known.x, x) else None

    def _at(self, x: Vector, y: Vector) -> _Known:
        if not (self._known and same(self._known.y, y) and same(self._known.x, x)):
            self._known = _Known(x, y)
        return self._known

    def _tilt(self, gradient: Vector, side: int) -> Vector:
        for tilt in self._tilts:
            gradient = gradient + tilt[side]
        return gradient

    def _evaluate(
        self,
        known: _Known,
        differentiate: Callable[[Evaluation], list[Vector]],
        *like: Vector,
        track_x: bool = True,
        noted: bool = True,
    ) -> list[Vector]:
        values = []

        def one(at: int) -> list[Vector]:
            evaluation = self._terms[at][1].evaluate(known.x, known.y, track_x=track_x, noted=noted)
            value = evaluation.value.detach()
            value = value if value.dtype is known.y.dtype else value.to(known.y.dtype)
            values.append(value if evaluation.readings is evaluation.value else evaluation.readings)
            return [value, *differentiate(evaluation)]

        known.value, *gradients = self._sum(one, like, values)
        ledger = self._engine.ledger
        for (_, term), readings in zip(self._terms, values, strict=True):
            if noted:
                ledger.note_each(term.names, readings)
        if gradients:
            ledger.count("gradients", self._batches)
        return gradients

    def _sum(
        self,
        one: Callable[[int], list[Tensor]],
        like: Sequence[Vector],
        values: list[Tensor] | None = None,
    ) -> list[Tensor]:
        """Add up the terms' results, and average them over the ranks in one exchange.

        The results are vectors ``like`` these. With ``values``, a scalar comes before them, and
        each term's own is gathered in that list, and averaged too.
        """
        engine = self._engine
        if not engine.team:
            return self._own_sum(one)
        try:
            totals = self._own_sum(one)
        except Exception:  # The other ranks are waiting for a message of this size.
            scalars = [] if values is None else [self._y_scalars(1 + len(self._terms))]
            engine.collective(engine.team.withdraw, torch.cat([*scalars, *like]).detach())
            raise
        own = [*totals, *(values or ())]
        joined = torch.cat([tensor.reshape(-1) for tensor in own])
        pieces = engine.collective(engine.team.average, joined).split([t.numel() for t in own])
        shared = [piece.view(t.shape).to(t.dtype) for piece, t in zip(pieces, own, strict=True)]
        if values:
            values[:] = shared[len(totals) :]
        return shared[: len(totals)]

    def _y_scalars(self, count: int) -> Tensor:
        layout = self._terms[0][1].scene.y.layout
        return torch.zeros(count, dtype=layout.dtype, device=layout.device)

    def _own_sum(self, one: Callable[[int], list[Tensor]]) -> list[Tensor]:
        engine, several = self._engine, len(self._terms) > 1
        if not several and self._terms[0][0] == 1:
            return one(0)
        totals: list[Tensor] = []
        for at, (weight, _) in enumerate(self._terms):
            if several:
                engine.boundary()
            parts = one(at)
            if weight != 1:
                parts = [part * engine.factor(weight, part) for part in parts]
            totals = [a + b for a, b in zip(totals, parts, strict=True)] if at else parts
        if several:
            engine.boundary()
        return totals


class Linearization:
    """The second derivatives of a loss at one point: H = d²g/dy² and J = d²g/dxdy.

    All products come from one forward pass, so they share its dropout masks.
    """

    def __init__(self, slope: Vector, loss: Loss, graphs: list[tuple[Evaluation, Vector]]) -> None:
        #: The gradient in y.
        self.slope = slope
        self._loss, self._graphs = loss, graphs
        self._latest: tuple[Vector, dict[str, Vector]] | None = None

    def hessian(self, v: Vector) -> Vector:
        """H v."""
        return self._products(v, "y")[0]

    def mixed(self, v: Vector) -> Vector:
        """J v, which has the size of x."""
        return self._products(v, "x")[0]

    def products(self, v: Vector) -> tuple[Vector, Vector]:
        """J v and H v, from one backward pass."""
        mixed, hessian = self._products(v, "x", "y")
        return mixed, hessian

    def _products(self, v: Vector, *sides: str) -> list[Vector]:
        if self._latest is None or not same(self._latest[0], v):
            self._latest = v, {}
        found = self._latest[1]
        if missing := [side for side in sides if side not in found]:

            def one(at: int) -> list[Vector]:
                evaluation, slope = self._graphs[at]
                inputs = [getattr(evaluation, side) for side in missing]
                return evaluation.differentiate(slope, inputs, v, retain_graph=True)

            like = [getattr(self._graphs[0][0], side) for side in missing]
            found.update(zip(missing, self._loss._sum(one, like), strict=True))
            self._loss._engine.ledger.count("hvps", self._loss._batches)
        return [found[side] for side in sides]


class Losses(NamedTuple):
    """An upper and a lower loss."""

    upper: Loss
    lower: Loss

    @staticmethod
    def blend(weighted: Iterable[tuple[float, Losses]]) -> Losses:
        """The weighted sum of several rounds' losses."""
        (weight, first), *rest = weighted
        return Losses(
            sum((w * losses.upper for w, losses in rest), weight * first.upper)._stacked(),
            sum((w * losses.lower for w, losses in rest), weight * first.lower)._stacked(),
        )
