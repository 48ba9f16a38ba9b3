"""What every task needs of its rank."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakSet

from rich.console import Console

from nestc_runtime.checkpoints.loading import load_for_inference
from nestc_runtime.checkpoints.reading import Checkpoint
from nestc_runtime.core.importing import import_package
from nestc_runtime.data.paths import Sources
from nestc_runtime.data.reader import FileData
from nestc_runtime.data.shared_reader import SharedFileData
from nestc_runtime.data.shares import Share
from nestc_runtime.dense.module_options import with_module_groups
from nestc_runtime.devices import device_name
from nestc_runtime.devices.cpu import CpuDevice
from nestc_runtime.distributed.agreement import run_on_rank0
from nestc_runtime.distributed.network import Network
from nestc_runtime.errors import printable
from nestc_runtime.job.tasks import Inference, Job, Reading
from nestc_runtime.spec import Pass, Spec
from nestc_runtime.training.trainer import Trainer


class Rank:
    def __init__(self, job: Job, network: Network) -> None:
        self.network = network
        """The job's own, which is free while the trainer's has exchanges in flight."""
        self.leads = network.rank == 0
        self.console = Console(stderr=True, quiet=not self.leads)
        self._job = job
        self.device = device_name(job.device)
        planned = job.cpu_package if self.device == "cpu" else None
        self._package = import_package(Path(planned or job.package))
        self.trainer_class: type[Trainer] = self._package.Trainer
        self.spec: Spec = importlib.import_module(".spec", self._package.__name__).SPEC
        if self.spec.module_group > 1:
            sys.path[:0] = job.module_folders
            graph = importlib.import_module(".dense", self._package.__name__).Dense(seed=0)
            self.spec = with_module_groups(self.spec, graph)
        self.share = Share(self.spec.batch, network.rank, network.size, self.spec.sample_group)
        self._open_files: WeakSet[FileData] = WeakSet()
        self._has_old_keys = False
        self._readers: Network | None = None

    def note(self, text: str) -> None:
        self.console.out(f"note: {printable(text)}", highlight=False)

    def on_rank0(self, failing: str, work: Callable[[], object]) -> Any:
        """What `work` gives on rank 0, through JSON. If it fails, every rank raises."""
        return run_on_rank0(self.network, failing, work)

    def files(
        self,
        task: Reading,
        sources: Sources,
        needs: Pass,
        shuffle_seed: int | None = None,
        kind: Callable[..., FileData] = FileData,
    ) -> FileData:
        """This rank's share of the inputs that a pass needs."""
        data = kind(
            *(sources, self.spec.inputs, self.spec.inputs_of(needs), self.share, shuffle_seed),
            header=task.header,
            quotes=task.quotes,
            for_prediction=isinstance(task, Inference),
        )
        if self._has_old_keys:
            data.warn_of_changed_keys()
        self._open_files.add(data)
        return data

    def training_files(self, task: Reading, sources: Sources, shuffle_seed: int | None) -> FileData:
        """The same for training, where several ranks share the reading. A collective."""
        if self.network.size == 1:
            return self.files(task, sources, self.spec.train, shuffle_seed)
        # The job's own network connects only a few pairs of ranks.
        self._readers = self._readers or Network.join(CpuDevice(), self._job.timeout)
        shared = partial(SharedFileData, network=self._readers)
        return self.files(task, sources, self.spec.train, shuffle_seed, shared)

    def close(self) -> None:
        if self._readers:
            self._readers.close()

    def took_weights_from(self, checkpoint: Checkpoint) -> None:
        """nestc 0.1.0, which recorded no program, gave a few kinds of cells other keys."""
        if checkpoint.manifest.program is None and not self._has_old_keys:
            self._has_old_keys = True
            for data in self._open_files:
                data.warn_of_changed_keys()

    @contextmanager
    def trainer(self, seed: int) -> Iterator[Trainer]:
        """After a fault it is not closed: that would wait for ranks which know nothing of it."""
        sys.path[:0] = self._job.module_folders
        trainer = self.trainer_class(seed=seed, device=self._job.device, timeout=self._job.timeout)
        yield trainer
        trainer.close()

    @contextmanager
    def trained(self, folder: str) -> Iterator[tuple[Trainer, Checkpoint]]:
        """A trainer that predicts as the newest checkpoint there would, and that checkpoint."""
        with self.trainer(seed=0) as trainer:
            checkpoint = load_for_inference(trainer.model, Path(folder))
            self.took_weights_from(checkpoint)
            yield trainer, checkpoint
