"""Trains the DLRM of docs/torchrec.md beside TorchRec's own, and prints how far apart they end.

It needs an environment with both nestc and TorchRec.
"""

import importlib
import json
import re
import sys
import tempfile
from pathlib import Path

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM
from torchrec.optim import RowWiseAdagrad

from nestc.compiler import compile_program
from nestc_dsl import parse

STEPS, SAMPLES, ROWS = 20, 64, 1_000
FEATURES = [f"c{number}" for number in range(1, 27)]
PAGE = Path(__file__).parents[1] / "docs" / "torchrec.md"
LAYERS = {
    "dense_arch.model._mlp.0._linear": "bottom.0",
    "dense_arch.model._mlp.1._linear": "bottom.1",
    "over_arch.model.0._mlp.0._linear": "logit.0",
    "over_arch.model.1": "logit.1",
}


def their_model() -> DLRM:
    tables = [
        EmbeddingBagConfig(ROWS, 16, name=feature.replace("c", "t"), feature_names=[feature])
        for feature in FEATURES
    ]
    return DLRM(EmbeddingBagCollection(tables), 13, [64, 16], [64, 1])


def weights_of(model: DLRM) -> dict[str, torch.Tensor]:
    """The dense layers under the program's names, and the tables under TorchRec's."""
    split = {key: key.rpartition(".") for key in model.state_dict()}
    names = {key: f"{LAYERS.get(layer, layer)}.{part}" for key, (layer, _, part) in split.items()}
    return {names[key]: value for key, value in model.state_dict().items()}


def random_batch() -> dict[str, object]:
    lengths = torch.randint(4, (len(FEATURES) * SAMPLES,), dtype=torch.int32)
    values = torch.randint(ROWS, (int(lengths.sum()),))
    return {
        "counts": torch.rand(SAMPLES, 13),
        "sparse": KeyedJaggedTensor.from_lengths_sync(FEATURES, values, lengths),
        "label": torch.randint(2, (SAMPLES,)),
    }


def train_theirs(model: DLRM, batches: list[dict[str, object]]) -> list[float]:
    dense = [*model.dense_arch.parameters(), *model.over_arch.parameters()]
    optimizers = [
        RowWiseAdagrad(model.sparse_arch.parameters(), lr=0.02, eps=1e-8),
        torch.optim.Adam(dense, lr=0.001),
    ]
    losses = []
    for batch in batches:
        logits = model(batch["counts"], batch["sparse"]).squeeze(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, batch["label"].float())
        model.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
    return losses


def main(folder: Path) -> None:
    torch.manual_seed(0)
    program = re.findall(r"```nest\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[0]
    compile_program(parse(program)).write(folder)
    sys.path.insert(0, str(folder))
    model, batches = their_model(), [random_batch() for _ in range(STEPS)]
    with importlib.import_module("dlrm").Trainer() as trainer:
        trainer.load_state_dict(weights_of(model))
        ours = [float(step.loss) for step in trainer.train(batches)]
        theirs, trained = train_theirs(model, batches), trainer.state_dict()
        trainer.load_state_dict(weights_of(model))
        gaps = [(trained[name] - value).abs().max() for name, value in trainer.state_dict().items()]
    losses = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    print(json.dumps({"steps": STEPS, "loss gap": losses, "weight gap": float(max(gaps))}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
