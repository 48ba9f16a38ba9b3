"""Ranks that are real processes, forked from one that has already spent seconds importing torch."""

import multiprocessing
import os

from nestc_runtime.job.__main__ import main

multiprocessing.set_forkserver_preload(["nestc_runtime.job.running", "torch._dynamo"])


class ForkedRank:
    """As much of a `subprocess.Popen` as a command uses. `prepare(rank)` runs in the new process.

    The "fork" method is for a caller that has no threads, and shares what that has loaded.
    """

    def __init__(self, folder, settings, prepare=None, method="forkserver"):
        context = multiprocessing.get_context(method)
        self._process = context.Process(target=_run, args=(folder, settings, prepare))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill
        self.communicate = self._process.join

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)


def _run(folder, settings, prepare):
    os.environ.update(settings)
    if prepare:
        prepare(int(settings.get("RANK", "0")))
    main(folder)
