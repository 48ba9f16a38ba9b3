"""An alias of `nestc_runtime.training.trainer`, which the first generated packages import."""

from nestc_runtime.training.trainer import Batch, Step, Trainer

__all__ = ["Batch", "Step", "Trainer"]
