"""Compiles programs, and runs their trainers on several ranks within the test's own process.

A rank is a thread with a real gloo group over loopback, which starts in milliseconds where a
process takes seconds.
"""

import atexit
import functools
import importlib.util
import shutil
import sys
import tempfile
import threading
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from nestc.compiler import compile_program
from nestc_dsl import parse
from nestc_runtime.devices import VirtualDevice

TIMEOUT = timedelta(seconds=60)
_NAMING = threading.Lock()


@functools.cache
def _scratch():
    folder = tempfile.mkdtemp(prefix="nestc-tests-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def build(text, plan=None, **settings):
    """The generated package of a program, imported. Earlier ones of its name stay usable.

    Kernels are cached by package name and text, so programs that share both compile them once.
    """
    overrides = {key: str(value) for key, value in settings.items()}
    package = compile_program(parse(text, overrides=overrides), plan)
    folder = package.write(Path(tempfile.mkdtemp(dir=_scratch())))
    found = importlib.util.spec_from_file_location(package.name, folder / "__init__.py")
    module = importlib.util.module_from_spec(found)
    _take_name(module)
    found.loader.exec_module(module)

    class Trainer(module.Trainer):
        def __init__(self, *arguments, **options):
            _take_name(module)  # by which a trainer finds its plan, model and kernels
            super().__init__(*arguments, **options)

    module.Trainer = Trainer
    return module


def _take_name(package):
    with _NAMING:
        if sys.modules.get(package.__name__) is not package:
            for name in list(sys.modules):
                if name.partition(".")[0] == package.__name__:
                    del sys.modules[name]
            sys.modules[package.__name__] = package


def hostile(seed=0):
    """A `device` for `on_ranks`: the virtual device's streams, without the slow interpreter."""
    return lambda: VirtualDevice(seed, kernels="host")


def gloo_groups(ranks, kind=dist.ProcessGroupGloo):
    """A function that gives each rank its end of one new group. All must call it at once."""
    store = dist.HashStore()
    return lambda rank: kind(store, rank, ranks, TIMEOUT) if ranks > 1 else None


def on_ranks(package, ranks, body, seed=0, device=lambda: "cpu"):
    """Calls `body(trainer)` on each rank. Returns the results, or raises the first error."""
    return [outcome.result() for outcome in outcomes_on_ranks(package, ranks, body, seed, device)]


def outcomes_on_ranks(package, ranks, body, seed=0, device=lambda: "cpu", join=None):
    """The same, as one finished `Future` for each rank."""
    join, outcomes = join or gloo_groups(ranks), [Future() for _ in range(ranks)]

    def run(rank):
        group = join(rank)
        try:
            with package.Trainer(seed, device(), group=group) as trainer:
                result = body(trainer)
            outcomes[rank].set_result(result)
        except BaseException as error:
            outcomes[rank].set_exception(error)
        finally:
            groups.append(group)  # so that no rank sees a connection close early

    groups = []
    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(ranks)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes
