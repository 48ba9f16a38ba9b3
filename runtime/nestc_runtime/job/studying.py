"""`nestc simulate` and `nestc tune` on one rank: look at the data, and perhaps time some steps."""

from collections.abc import Iterator

from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shares import Batch, Share
from nestc_runtime.job.folder import Report
from nestc_runtime.job.probing import probe
from nestc_runtime.job.rank import Rank
from nestc_runtime.job.surveying import survey
from nestc_runtime.job.tasks import Study


def study(rank: Rank, task: Study) -> Report:
    spec, network = rank.spec, rank.network

    def batches(
        samples: int, own: int = network.rank, ranks: int = network.size
    ) -> Iterator[Batch]:
        share = Share(samples * ranks, own, ranks, spec.sample_group)
        if task.data is None:
            return GeneratedData(spec, share, seed=0).batches()
        needed = spec.inputs_of(spec.train)
        data = FileData(
            task.data, spec.inputs, needed, share, header=task.header, quotes=task.quotes
        )
        return data.batches()

    found = survey(spec, batches(task.samples, own=0, ranks=1))
    report: Report = {"survey": found, "device": rank.device}
    if task.calibrates:
        with rank.trainer(seed=0) as trainer:
            report["probe"] = probe(trainer, batches, task.samples)
    return report
