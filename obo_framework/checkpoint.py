"""The optimizer's ``state_dict``: writing it, and checking all of it before loading any."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from obo_framework import divergence, plain, settings
from obo_framework.batches import Batches, Held
from obo_framework.composition import Algorithm
from obo_framework.contracts import Feature
from obo_framework.distributed import Team
from obo_framework.divergence import Trends
from obo_framework.driver import Driver
from obo_framework.errors import CheckpointError, describe
from obo_framework.health import Health
from obo_framework.oracle.binding import write_buffer
from obo_framework.outcome import Packed
from obo_framework.variables import Variables

FORMAT = 2


class Standing(NamedTuple):
    """All that an optimizer carries from round to round, besides x and y."""

    rounds: int
    seed: int
    state: Packed
    held: Held
    trends: Trends
    health: Health


def write(driver: Driver, standing: Standing) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "kind": "obo.Optimizer",
        "composition": _outline(driver.algorithm),
        "rounds": standing.rounds,
        "seed": standing.seed,
        "frozen": _frozen(driver),
        "x": {name: t.detach().clone() for name, t in driver.x.named_contents().items()},
        "y": {name: t.detach().clone() for name, t in driver.y.named_contents().items()},
        "state": plain.encode(standing.state.unpack(), driver.device),
        "trends": dict(standing.trends),
        "health": standing.health._asdict(),
        **write_held(standing.held, _place(driver), driver.device),
    }


def restore(driver: Driver, saved: Mapping[str, Any]) -> Standing:
    """Check a snapshot, copy its x and y into the user's objects, and return the rest."""
    with reading(saved, "obo.Optimizer"):
        ours, theirs = _outline(driver.algorithm), saved["composition"]
        for slot in (*ours, *theirs):
            if ours.get(slot) != theirs.get(slot):
                raise CheckpointError(
                    f"The checkpoint is of another algorithm: its {slot} is {theirs.get(slot)}, "
                    f"and this optimizer's is {ours.get(slot)}."
                )
        for variables in (driver.x, driver.y):
            _check_fit(variables, saved[variables.role])
        if changed := sorted(set(saved["frozen"]) ^ set(_frozen(driver))):
            raise CheckpointError(
                f"The checkpoint has other parameters frozen than this optimizer: {changed}."
            )
        state = plain.decode(saved["state"], driver.device)
        outdated = _outdated_slots(driver.algorithm, saved["format"])
        fresh = driver.initial_state().unpack()
        state = {slot: state[slot] for slot in fresh if slot not in outdated}
        _check_state(state, fresh)
        trends = {loop: tuple(trend) for loop, trend in saved["trends"].items()}
        divergence.check(trends)
        held = read_held(saved, _place(driver), driver.device)
        health = Health(**saved["health"]) if saved["format"] > 1 else Health()
        rounds, seed = int(saved["rounds"]), int(saved["seed"])
    for variables in (driver.x, driver.y):
        tensors, buffers = saved[variables.role], {slot.name: slot for slot in variables.buffers}
        for name, tensor in variables.named_contents().items():
            if name in buffers:
                write_buffer(buffers[name], tensors[name].to(tensor.device, copy=True))
            else:
                tensor.detach().copy_(tensors[name])
    # A part that starts afresh does so from the x and y that were just loaded.
    state = (driver.initial_state().unpack() if outdated else fresh) | state
    return Standing(rounds, seed, Packed.of(state), held, trends, health)


def _outdated_slots(algorithm: Algorithm, saved_format: int) -> set[str]:
    """The slots with a part whose ``state_format`` is later than the checkpoint's."""
    parts = (field for field in settings.walk(algorithm) if field.is_part)
    slots = {f.path[0] for f in parts if getattr(f.value, "state_format", 1) > saved_format}
    # An estimator that has no v of its own may keep a state of the inner solver.
    if "inner" in slots and Feature.LINEAR_SOLUTION not in algorithm.estimator.provides:
        slots.add("estimator")
    return slots


@contextlib.contextmanager
def reading(saved: Any, kind: str) -> Iterator[None]:
    """Check a snapshot's kind and format, and blame the snapshot for whatever it then lacks."""
    if not isinstance(saved, Mapping) or saved.get("kind") != kind:
        raise CheckpointError(
            f"Expected the state_dict() of an {kind}; received {describe(saved)}."
        )
    if saved.get("format") not in range(1, FORMAT + 1):
        raise CheckpointError(
            f"The checkpoint has format {saved.get('format')!r}, and this release reads formats "
            f"up to {FORMAT}. Upgrade obo-framework."
        )
    try:
        with torch.inference_mode(False):
            yield
    except CheckpointError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"The checkpoint is damaged or incomplete: {error!r}.") from error


def _frozen(driver: Driver) -> list[str]:
    return [v.label(slot.name) for v in (driver.x, driver.y) for slot in v.frozen]


def _place(driver: Driver) -> list[int]:
    return Team.place(driver.team and driver.team.group)


def write_held(held: Held, place: list[int], device: torch.device) -> dict[str, Any]:
    """The window's batches. Each rank has its own, so they are labelled with it."""
    encoded = [plain.encode(pair and tuple(pair), device) for pair in held]
    return {"held": encoded, "rank": place, "device": str(device)}


def read_held(saved: Mapping[str, Any], place: list[int], device: torch.device) -> Held:
    if saved["held"] and list(saved["rank"]) != place:
        raise CheckpointError(
            "The checkpoint holds the window's batches of rank {} of {}, so it cannot be resumed "
            "on rank {} of {}. Use the same number of ranks, each with its own state_dict.".format(
                *saved["rank"], *place
            )
        )
    return tuple(pair and Batches(*plain.decode(pair, device)) for pair in saved["held"])


def _outline(algorithm: Algorithm) -> dict[str, str]:
    """The choices that give state its meaning. Step sizes, counts and tolerances are left out."""
    outline = {}
    for field in settings.walk(algorithm):
        if field.is_part and field.value is not None:
            outline[field.name] = type(field.value).__name__
        elif isinstance(field.value, type):
            outline[field.name] = field.value.__name__
        elif isinstance(field.value, str | bool) or (field.range and field.range.structural):
            outline[field.name] = repr(field.value)
        elif isinstance(field.value, Mapping):
            # Such as the names of parameter groups, which own state by position.
            tables = [key for key, item in field.value.items() if isinstance(item, Mapping)]
            outline |= {field.name: repr(tables)} if tables else {}
            outline |= {f"{field.name}.{k}": "True" for k, v in field.value.items() if v is True}
    return outline


def _check_fit(variables: Variables, saved: Mapping[str, Tensor]) -> None:
    ours = variables.named_contents()
    if ours.keys() != saved.keys():
        raise CheckpointError(
            f"The checkpoint's {variables.role} has other tensors: it lacks "
            f"{sorted(ours.keys() - saved.keys())} and adds {sorted(saved.keys() - ours.keys())}."
        )
    for name, tensor in ours.items():
        if saved[name].is_meta or saved[name].layout is not tensor.layout:
            raise CheckpointError(f"The checkpoint has no values for {variables.label(name)}.")
        if (tensor.shape, tensor.dtype) != (saved[name].shape, saved[name].dtype):
            raise CheckpointError(
                f"{variables.label(name)} has shape {tuple(tensor.shape)} and {tensor.dtype}, but "
                f"shape {tuple(saved[name].shape)} and {saved[name].dtype} in the checkpoint."
            )


def _check_state(loaded: Mapping[str, Any], fresh: Mapping[str, Any]) -> None:
    for slot, theirs in loaded.items():
        start = fresh[slot]
        # A part that starts with no state may build any in its first round.
        if start is not None and _shapes(start) != _shapes(theirs):
            raise CheckpointError(
                f"The checkpoint's state for the {slot} part has shapes {_shapes(theirs)}, and "
                f"this optimizer's has {_shapes(start)}."
            )


def _shapes(state: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in pytree.tree_leaves(state) if isinstance(leaf, Tensor)]
