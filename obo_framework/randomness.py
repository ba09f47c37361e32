"""Each round draws from a stream of its own, fixed by the seed and the round's number."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def round_seed(seed: int, completed: int) -> int:
    """Mix a seed and a round's number into the 32 bits that the CPU generator reads."""
    return ((seed * 0x9E3779B97F4A7C15 + (completed + 1) * 0xBF58476D1CE4E5B9) >> 32) % 2**32


def states(device: torch.device) -> list[Tensor]:
    """The states of the default generators that work on this device may draw from."""
    found = [torch.default_generator.get_state()]
    if device.type != "cpu":
        found.append(torch.get_device_module(device).get_rng_state(device))
    return found


def reseed(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from this seed, and afterwards give the user's streams back untouched."""
    on_cpu, *on_device = states(device)
    try:
        reseed(seed, device)
        yield
    finally:
        torch.default_generator.set_state(on_cpu)
        for state in on_device:
            torch.get_device_module(device).set_rng_state(state, device)
