"""The processes that share a command: one, or all those that torchrun started."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

import obo_framework as obo


class Ranks:
    """Exchanges within a process group. Without a group, there is one rank."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        #: Whether this is the rank that writes and prints.
        self.leads = self.rank == 0

    def check_device(self, device: str) -> None:
        """Refuse ranks that would share a GPU, on which NCCL fails or hangs."""
        if self.size > 1 and torch.device(device).type == "cuda":
            here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
            if here > gpus or (here > 1 and torch.device(device).index is not None):
                raise obo.OptionError(
                    f"Each of {here} ranks needs a GPU of its own, and there are {gpus}. "
                    "Start no more ranks than that, and give the device as 'cuda'."
                )

    def all_gather[T](self, value: T) -> Sequence[T]:
        """Every rank's value, in order."""
        if self.group is None:
            return [value]
        values: list[Any] = [None] * self.size
        with self._in_contact():
            dist.all_gather_object(values, value, group=self.group)
        return values

    def by_leader[T](self, action: Callable[[], T]) -> T:
        """Let the leader act, and give its result, or its error, to all."""
        if self.group is None:
            return action()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = action()
            except (obo.Error, OSError) as error:
                outcome[1] = error
        with self._in_contact():
            dist.broadcast_object_list(outcome, group=self.group, group_src=0)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def _in_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise obo.DistributedError(
                f"Rank {self.rank} lost contact with another rank, which has died or did not "
                f"answer in time. ({error})"
            ) from error


ALONE = Ranks()


@contextlib.contextmanager
def launched(timeout: float) -> Iterator[Ranks]:
    """Join the ranks that torchrun's variables describe, if there are any."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ALONE
        return
    backend = "gloo"
    if torch.cuda.is_available() and dist.is_nccl_available():
        # The device "cuda" then means this rank's own GPU. NCCL starts only if it is used.
        gpus = torch.cuda.device_count()
        if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= gpus:
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % gpus)
            backend = "cpu:gloo,cuda:nccl"
    try:
        dist.init_process_group(backend, timeout=datetime.timedelta(seconds=timeout))
    except (RuntimeError, ValueError) as error:
        raise obo.DistributedError(f"Could not join the other ranks. ({error})") from error
    try:
        yield Ranks(dist.group.WORLD)
    finally:
        dist.destroy_process_group()
