"""Under SLURM's `srun`, each task is a rank. This gives it the variables that torchrun would."""

import os
import re
import zlib

_PORTS = range(20_000, 32_000)  # below those that Linux hands out to outgoing connections


def adopt_srun_variables() -> None:
    """Does nothing if ranks were assigned some other way, as by `srun torchrun`.

    A batch script sees SLURM_NTASKS too, though it is one process. Only `srun` counts a step's.
    """
    variables = os.environ
    tasks = variables.get("SLURM_STEP_NUM_TASKS", "1")
    if tasks == "1" or "RANK" in variables:
        return
    variables.update(RANK=variables["SLURM_PROCID"], WORLD_SIZE=tasks)
    variables.setdefault("LOCAL_RANK", variables.get("SLURM_LOCALID", "0"))
    variables.setdefault("MASTER_ADDR", _first_host(variables.get("SLURM_STEP_NODELIST", "")))
    step = f"{variables.get('SLURM_JOB_ID')}.{variables.get('SLURM_STEP_ID')}"
    variables.setdefault("MASTER_PORT", str(_PORTS[zlib.crc32(step.encode()) % len(_PORTS)]))


def _first_host(hosts: str) -> str:
    """Task 0's: `gpu03` of `gpu[03-05,07],spare1`. Tasks on one host meet over loopback."""
    first = re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).partition(",")[0]
    return "127.0.0.1" if first == hosts else first
