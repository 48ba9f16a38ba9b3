"""Compiles programs, and runs their trainers on several ranks within the test's own process.

A rank is a thread with a real gloo group over loopback, which starts in milliseconds where a
process takes seconds.
"""

import ast
import functools
import sys
import threading
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

import nestc
from nestc.importing import _checked
from nestc_runtime.devices import VirtualDevice

TIMEOUT = timedelta(seconds=60)
GRACE_SECONDS = 20  # for the other ranks to end, once one has failed
_UNUSED_TAG = 1 << 21


def _one_thread_at_a_time(function):
    lock = threading.RLock()

    @functools.wraps(function)
    def locked(*arguments, **options):
        with lock:
            return function(*arguments, **options)

    return locked


# Ranks parse kernels at the same moment: Triton does at each one's first launch, and numba when it
# compiles. Until 3.11.8, Python counts the depth of all threads' parses in one variable, so a rank
# dies of a SystemError if garbage collection lets another in (CPython's gh-106905).
if sys.version_info < (3, 11, 8):
    ast.parse = _one_thread_at_a_time(ast.parse)


def build(text, plan=None, machines=None, **settings):
    """The generated package of a program, imported under a name of its own.

    Unless told of machines, it is pipelined and its tables are split by rows, even where the
    compiler would find a tiny program not worth it.
    """
    program = _checked(None, text, settings)
    if machines is None and program.schedule.lookahead is None:
        program = replace(program, schedule=replace(program.schedule, lookahead=1))
    if machines is None:
        tables = tuple(replace(table, shard=table.shard or "rows") for table in program.tables)
        program = replace(program, tables=tables)
    return nestc.compile(program, plan=plan, cluster=machines)


def hostile(seed=0):
    """A `device` for `on_ranks`: the virtual device's streams, without the slow interpreter."""
    return lambda: VirtualDevice(seed, kernels="host")


def gloo_groups(ranks, kind=dist.ProcessGroupGloo):
    """A function that gives each rank its end of one new group. All must call it at once."""
    store = dist.HashStore()
    return lambda rank: kind(store, rank, ranks, TIMEOUT) if ranks > 1 else None


def on_ranks(package, ranks, body, seed=0, device=lambda: "cpu", **options):
    """Calls `body(trainer)` on each rank. Gives the results, or at once the first error."""
    running = _Ranks(package, ranks, body, seed, device, gloo_groups(ranks), **options)
    if running.errors:
        running.abandon()
    return [outcome.result() for outcome in running.outcomes]


def outcomes_on_ranks(package, ranks, body, seed=0, device=lambda: "cpu", join=None):
    """The same, as one finished `Future` for each rank, where ranks are meant to fail together.

    If one fails and leaves another waiting for it, its error is raised after `GRACE_SECONDS`.
    """
    running = _Ranks(package, ranks, body, seed, device, join or gloo_groups(ranks))
    if wait(running.outcomes, GRACE_SECONDS).not_done:
        running.abandon()
    return running.outcomes


class _Ranks:
    """Starts a thread for each rank, and returns when all have finished or one has failed."""

    def __init__(self, package, ranks, body, seed, device, join, **options):
        self.outcomes = [Future() for _ in range(ranks)]
        self.errors = []  # in the order in which they were raised
        self._groups = []  # kept, so that no rank sees a connection close early
        self._news = threading.Semaphore(0)

        def work(rank):
            self._groups.append(group := join(rank))
            trainer = package.Trainer(seed, device(), group=group, **options)
            with trainer, self._reporting():  # closing a trainer may wait for the others
                return body(trainer)

        for rank in range(ranks):
            threading.Thread(target=self._run, args=(work, rank), daemon=True).start()
        while not (self.errors or all(outcome.done() for outcome in self.outcomes)):
            self._news.acquire()

    def abandon(self):
        """Frees the ranks that are waiting in a collective, and raises the first error."""
        for group in filter(None, self._groups):
            with suppress(RuntimeError):  # gloo drops all its connections at a timeout
                peer = (group.rank() + 1) % group.size()
                group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        wait(self.outcomes, GRACE_SECONDS)
        raise self.errors[0]

    def _run(self, work, rank):
        try:
            with self._reporting():
                self.outcomes[rank].set_result(work(rank))
        except BaseException as error:
            self.outcomes[rank].set_exception(error)
        self._news.release()

    @contextmanager
    def _reporting(self):
        try:
            yield
        except BaseException as error:
            self.errors.append(error)
            self._news.release()
            raise
