"""How much memory there is, so that tables are refused before the system kills the process."""

import json
import resource
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import psutil
import torch
from rich.filesize import decimal

from nestc_runtime.devices.vendors import identity_of
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import StorageError
from nestc_runtime.spec import TABLES_SHARE_OF_DEVICE, Group
from nestc_runtime.tables.rows import row_bytes

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUP_FILES = {  # by controller, which version 2 leaves empty: the limit, the use, and the prefix
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_HELP = "help: use more machines, `dtype = bf16`, or `store = disk`"


def with_room(
    groups: Sequence[Group], group_rows: Sequence[int], network: Network, device: torch.device
) -> tuple[Group, ...]:
    """A collective. The `store` "auto" becomes host memory, unless all devices have room."""

    def stored(store: Literal["device", "memory"]) -> tuple[Group, ...]:
        return tuple(replace(x, store=store) if x.store == "auto" else x for x in groups)

    if any(group.store == "auto" for group in groups):
        with suppress(StorageError):
            refuse_too_large(stored("device"), group_rows, network, device, TABLES_SHARE_OF_DEVICE)
            return stored("device")
    refuse_too_large(stored("memory"), group_rows, network, device)
    return stored("memory")


def refuse_too_large(
    groups: Sequence[Group],
    group_rows: Sequence[int],
    network: Network,
    device: torch.device,
    share_of_device: float = 1,
) -> None:
    """A collective, so that a host's ranks count together, and all ranks refuse alike."""
    free_on_device = _free_on_device(device)
    needs = {"memory": 0, "device": 0, "disk": 0}
    for group, rows in zip(groups, group_rows, strict=True):
        store = "memory" if group.store == "device" and free_on_device is None else group.store
        needs[store] += rows * row_bytes(group)
    host = socket.gethostname()
    pools = [
        (f"the memory of {host}", "", needs["memory"], _free_on_host()),
        (f"the address space of rank {network.rank}", "", needs["memory"], _free_address_space()),
    ]
    if free_on_device is not None:
        free = int(share_of_device * free_on_device)
        pools.append(
            (f"the memory of {device} on {host}", identity_of(device), needs["device"], free)
        )
    totals: dict[str, tuple[str, int, int]] = {}
    for report in network.all_gather_text(json.dumps(pools)):
        for pool, identity, need, free in json.loads(report):
            _, had, least = totals.get(identity or pool, (pool, 0, free))
            totals[identity or pool] = pool, had + need, min(least, free)
    for pool, need, free in totals.values():
        if need > free:
            raise StorageError(
                f"the tables and their optimizer state need {decimal(need)} of {pool}, "
                f"but {decimal(free)} is available\n{_HELP}"
            )


def available_memory() -> int:
    """How many more bytes this process may take."""
    return min(_free_on_host(), _free_address_space())


def _free_on_device(device: torch.device) -> int | None:
    """None if it computes in the host's memory."""
    return None if device.type == "cpu" else torch.get_device_module(device).mem_get_info(device)[0]


def _free_on_host() -> int:
    return max(0, min([int(psutil.virtual_memory().available), *_free_in_cgroups()]))


def _free_address_space() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return 2**63
    return max(0, limit - int(psutil.Process().memory_info().vms))


def _free_in_cgroups() -> Iterator[int]:
    """Each ancestor's limit counts too. In a container, only the top of the path may exist."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, controller, own in (line.split(":", 2) for line in lines):
        if controller in _CGROUP_FILES:
            path = Path(own.lstrip("/"))
            for level in (path, *path.parents):
                yield from _free_in(CGROUPS / controller / level, *_CGROUP_FILES[controller])


def _free_in(folder: Path, limit_file: str, use_file: str, prefix: str) -> Iterator[int]:
    """Nothing if there is no limit. Cached files count as free, since the system gives them up."""
    try:
        limit, used = (int((folder / name).read_text()) for name in (limit_file, use_file))
        stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):
        return
    cached = sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    yield limit - used + cached
