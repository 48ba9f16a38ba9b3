"""What is done with the frozen files, both by the release that froze them and by the tests.

It uses only what the release documented, and imports nothing of nestc itself.
"""

import contextlib
import io
import json
import re
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch

FROZEN = Path(__file__).with_name("frozen")
SEED = 3
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@contextlib.contextmanager
def importing_from(*folders):
    """Puts folders first on the path. Their packages are imported afresh, and then forgotten."""

    def forget():
        packages = {file.parent.name for folder in folders for file in folder.glob("*/__init__.py")}
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]

    forget()
    try:
        with mock.patch.object(sys, "path", [*map(str, folders), *sys.path]):
            yield
    finally:
        forget()


def batches(rank=0, world_size=1):
    """One rank's share of the frozen batches. The last is held out from training."""

    def column(samples):
        if isinstance(samples[0], dict):
            lists = [sample["ids"] for sample in samples]
            ids = [each for ids in lists for each in ids]
            return torch.tensor(ids, dtype=torch.int64), torch.tensor([len(x) for x in lists])
        return torch.tensor(samples)

    def share(samples):
        size = len(samples) // world_size
        return samples[rank * size : (rank + 1) * size]

    frozen = json.loads((FROZEN / "batches.json").read_text())
    return [{name: column(share(samples)) for name, samples in batch.items()} for batch in frozen]


def flattened(outputs):
    """A model's outputs, with those for each token as two tensors."""
    tensors = {}
    for name, output in outputs.items():
        if isinstance(output, tuple):
            tensors[f"output/{name}"], tensors[f"output/{name}.lengths"] = output
        else:
            tensors[f"output/{name}"] = output
    return tensors


def state(trainer):
    """All that a trainer holds and gives after training, the same on every rank."""
    held_out = batches(trainer.rank, trainer.world_size)[-1:]
    (outputs,) = trainer.predict(batches()[-1:])
    return {
        **{f"weights/{name}": x for name, x in trainer.state_dict().items()},
        **{f"optimizer/{name}": x for name, x in trainer.optimizer_state().items()},
        **{f"metric/{name}": torch.tensor(x) for name, x in trainer.evaluate(held_out).items()},
        **flattened(outputs),
    }


def results(trainer):
    """The losses and the state, after training on all batches but the last."""
    steps = trainer.train(batches(trainer.rank, trainer.world_size)[:-1])
    losses = torch.tensor([float(step.loss) for step in steps])
    return {"losses": losses, **state(trainer)}


def exported_outputs(folder):
    with importing_from(folder, FROZEN / "modules"):
        return flattened(import_module("released_layers").Model()(batches()[-1]))


def printed_by(page, nestc):
    """Runs a page's blocks in the current folder, and gives what its Python prints."""
    blocks = BLOCK.findall(page.read_text())
    for language, text in blocks:
        if language == "nest":
            name = re.search(r"^pipeline (\w+)", text, re.MULTILINE)[1]
            Path(f"{name}.nest").write_text(text)
            nestc("compile", f"{name}.nest", "-o", ".")
    namespace, printed = {"__name__": "__main__"}, io.StringIO()
    with importing_from(Path.cwd()), _repeating_draws(), contextlib.redirect_stdout(printed):
        for language, text in blocks:
            if language == "python":
                exec(compile(text, f"a block of {page.name}", "exec"), namespace)
    return printed.getvalue()


@contextlib.contextmanager
def _repeating_draws():
    """The pages draw random batches, whose values must not depend on how far a trainer reads."""

    def repeating(draw):
        return lambda *sizes, **options: draw(
            *sizes, **{"generator": torch.Generator().manual_seed(SEED), **options}
        )

    draws = {name: repeating(getattr(torch, name)) for name in ("rand", "randint", "randn")}
    with mock.patch.multiple(torch, **draws):
        yield
