"""What type checkers and editors see of `__init__.py`, whose names are imported late."""

from nestc.importing import compile as compile
from nestc.prover import Refuted as Refuted
from nestc.torchrec import from_torchrec as from_torchrec
from nestc_dsl import *  # noqa: F403
from nestc_runtime.checkpoints.warm_start import WarmStart as WarmStart
from nestc_runtime.data.hashing import bucket as bucket
from nestc_runtime.data.reader import FileData as FileData
from nestc_runtime.data.shares import Share as Share
from nestc_runtime.devices import VirtualDevice as VirtualDevice
from nestc_runtime.errors import *  # noqa: F403
from nestc_runtime.model.sharded import ShardedModel as ShardedModel
from nestc_runtime.spec import Input as Input
from nestc_runtime.training.torchrec import TorchRecTrainer as TorchRecTrainer
from nestc_runtime.training.trainer import Batch as Batch
from nestc_runtime.training.trainer import Step as Step
from nestc_runtime.training.trainer import Trainer as Trainer
