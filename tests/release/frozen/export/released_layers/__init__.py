"""A trained model. Exported by nestc; it needs only torch, numpy and safetensors."""

from pathlib import Path

from ._runtime.export.model import ExportedModel

from .dense import Dense
from .spec import SPEC

__all__ = ["Model"]


class Model(ExportedModel):
    """An `nn.Module` from a batch, a dict by input name, to the program's outputs, by name.

    model = Model()
    outputs = model(batch)
    """

    def __init__(self, weights: str | Path = Path(__file__).with_name("model.safetensors")) -> None:
        super().__init__(SPEC, Dense, Path(weights))
