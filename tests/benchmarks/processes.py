"""The processes that rounds are played in."""

import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import tables


def _configure(threads, cache, pin):
    """Runs before the process imports any library that reads these settings."""
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(threads)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["KINETO_LOG_LEVEL"] = "6"
    if pin and hasattr(os, "sched_setaffinity"):  # XLA sizes its thread pool by this alone.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-threads:])
    warnings.simplefilter("ignore")


def pool(size, threads, cache, *, pin=False):
    return ProcessPoolExecutor(
        size, multiprocessing.get_context("spawn"), _configure, (threads, cache, pin)
    )


_seated = []  # In a seat's process, its occupant.


def _seat(make, *arguments):
    _seated.append(make(*arguments))


def _ask(method, *arguments):
    return getattr(_seated[0], method)(*arguments)


class Seat:
    """An object that lives in a process of its own, until the exit stack is closed."""

    def __init__(self, settings, stack, make, *arguments):
        threads = settings.threads or tables.cores()
        self._process = stack.enter_context(pool(1, threads, settings.cache, pin=True))
        self._process.submit(_seat, make, *arguments).result()

    def ask(self, method, *arguments):
        return self._process.submit(_ask, method, *arguments).result()


def progress(message):
    print(message, file=sys.stderr, flush=True)
