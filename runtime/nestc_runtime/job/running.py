"""Joins the other ranks, and does the job's task."""

import json
from itertools import chain
from typing import assert_never

import torch.distributed as dist

from nestc_runtime.distributed.network import Network
from nestc_runtime.job.diagnosis import diagnose
from nestc_runtime.job.exporting import export
from nestc_runtime.job.folder import JobFolder, Report
from nestc_runtime.job.predicting import evaluate, predict
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.studying import study
from nestc_runtime.job.tasks import Diagnosis, Evaluation, Export, Inference, Job, Study, Training
from nestc_runtime.job.training import train
from nestc_runtime.job.warnings import diverting_notes, diverting_warnings


def run_rank(folder: JobFolder, number: int) -> Report:
    job = folder.job()
    if job.local_ranks > 1:  # they meet through a file, so that no port need be chosen or open
        rendezvous = (folder.path / "rendezvous").resolve().as_uri()
        dist.init_process_group("gloo", rendezvous, rank=number, world_size=job.local_ranks)
    network = Network.join(timeout=job.timeout)
    own: list[str] = []

    def hear(text: str) -> None:
        own.append(text)
        folder.put_warning(text)

    with diverting_warnings(hear):
        report = run(job, network)
    if job.local_ranks < network.size:  # under torchrun, each rank has a command of its own
        gathered = map(json.loads, network.all_gather_text(json.dumps(own)))
        for text in dict.fromkeys(chain.from_iterable(gathered)):
            folder.put_warning(text)
    network.close()
    if job.local_ranks > 1:
        dist.destroy_process_group()
    return report


def run(job: Job, network: Network) -> Report:
    rank = Rank(job, network)
    with diverting_notes(rank.note):
        report = _do(rank, job)
    rank.close()  # not after a fault, of which the other ranks may know nothing
    return report


def _do(rank: Rank, job: Job) -> Report:
    match job.task:
        case Training():
            return train(rank, job.task)
        case Evaluation():
            return evaluate(rank, job.task)
        case Inference():
            return predict(rank, job.task)
        case Export():
            return export(rank, job.task)
        case Study():
            return study(rank, job.task)
        case Diagnosis():
            return diagnose(rank, job.device)
        case _:
            assert_never(job.task)
