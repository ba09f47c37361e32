"""A ``torch.optim`` scheduler, seen as a function of the round's number."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import obo_framework as obo

#: The settings of each parameter group.
type Groups = list[dict[str, Any]]


def settings_of(optimizer: Any) -> Groups:
    return [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]


class Playback:
    """Plays a scheduler from its start up to a given round.

    So a scheduler has no state to save or roll back, and a checkpoint that is loaded with another
    step size goes on where that step size's schedule would be. The position reached is kept for
    each optimizer, which its layout stands for, so a round costs one tick.
    """

    def __init__(self) -> None:
        self._positions: weakref.WeakKeyDictionary[obo.Layout, tuple[int, Groups, Iterator[Groups]]]
        self._positions = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Playback, ()

    def after(self, completed: int, layout: obo.Layout, build: Callable[[], Any]) -> Groups:
        """The groups' settings after so many rounds, under the scheduler that ``build`` makes."""
        # Taken out, so that a tick that is interrupted leaves no position behind.
        position = self._positions.pop(layout, None)
        if position is None or position[0] > completed:
            position = -1, [], _play(build())
        reached, groups, following = position
        for _ in range(reached, completed):
            groups = next(following)
        self._positions[layout] = completed, groups, following
        return groups


def _play(scheduler: Any) -> Iterator[Groups]:
    scheduler.optimizer.step()  # Nothing has a gradient, but a scheduler warns if it ticks first.
    while True:
        yield settings_of(scheduler.optimizer)
        try:
            scheduler.step()
        except ValueError as error:
            raise obo.OptionError(f"The scheduler cannot go on: {error}") from None
