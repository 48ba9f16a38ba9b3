"""torchrun, on loopback and without its noise: `python -m nestc_runtime.job.loopback FOLDER N`."""

import logging
import signal
import socket
import sys
from pathlib import Path

from torch.distributed import TCPStore, run  # type: ignore[attr-defined]
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from nestc_runtime.job.folder import JobFolder

HOST = "127.0.0.1"


def main(folder: JobFolder, ranks: int) -> int:
    logging.disable()
    store = _store()
    options = [f"--nproc-per-node={ranks}", f"--master-addr={HOST}", f"--master-port={store.port}"]
    options += [f"--log-dir={folder.path / 'torchrun'}", "--max-restarts=0"]
    try:
        run.run(run.parse_args([*options, "--module", "nestc_runtime.job", str(folder.path)]))
    except ChildFailedError as error:
        statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
        # torchrun itself ends the survivors with SIGTERM.
        first = {rank: status for rank, status in statuses.items() if status != -signal.SIGTERM}
        for rank, status in (first or statuses).items():
            folder.put_death(rank, status)
        return 1
    except SignalException:
        return 1
    return 0


def _store() -> TCPStore:
    """torchrun's own store would listen on every interface. It joins this one instead."""
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        HOST, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


if __name__ == "__main__":
    sys.exit(main(JobFolder(Path(sys.argv[1])), int(sys.argv[2])))
