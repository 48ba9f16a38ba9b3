"""Made frozen/ from its programs: `RELEASE/.venv/bin/python tests/release/freeze.py RELEASE`.

RELEASE is a checkout of the release. This is kept as the record of the method; see README.md.
"""

import contextlib
import hashlib
import json
import random
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import replay
import torch
from replay import FROZEN
from safetensors.torch import save_file

import nestc_runtime

RELEASE = Path(sys.argv[1]).resolve()


def nestc(*arguments):
    subprocess.run([RELEASE / ".venv/bin/nestc", *arguments], check=True)


def batch(draw, size=8):
    def ids(rows):
        return [draw.randrange(rows) for _ in range(size)]

    def lists(rows, lengths):
        return [{"ids": [draw.randrange(rows) for _ in range(n)]} for n in lengths]

    lengths = draw.sample([0, 1, 2, 3, 4, 5, 6, 6], size)
    return {
        "user": ids(9),
        "item": ids(11),
        "genre": ids(4),
        "city": ids(10**9),
        "shop": [(n - 4) * 2**60 for n in ids(9)],
        "history": lists(11, lengths),
        "actions": lists(3, lengths),
        "tags": lists(7, ids(4)),
        "times": [{"ids": sorted(each["ids"])} for each in lists(10**6, lengths)],
        "counts": [[round(draw.gauss(1, 1), 2) for _ in range(3)] for _ in range(size)],
        "label": draw.sample([0.0, 1.0] * (size // 2), size),
    }


def freeze_inputs():
    draw = random.Random(0)
    lines = ",\n".join(json.dumps(batch(draw)) for _ in range(6))
    Path("batches.json").write_text(f"[\n{lines}\n]\n")
    save_file({"start": torch.linspace(-1, 1, 36).view(9, 4)}, "users.safetensors")
    plan = dict(replay.BLOCK.findall((RELEASE / "docs/plans.md").read_text()))["plan"]
    Path("mine.plan").write_text(plan)


def freeze_package(name):
    plan = ["--plan", "mine.plan"] if name == "released_planned" else []
    nestc("compile", f"programs/{name}.nest", *plan, "-o", "packages")
    with (
        replay.importing_from(FROZEN / "packages", FROZEN / "modules"),
        import_module(name).Trainer(replay.SEED, "cpu") as trainer,
    ):
        results = {key: value.clone() for key, value in replay.results(trainer).items()}
        save_file(results, f"results/{name}.safetensors")
        if name == "released_layers":
            trainer.save("checkpoint")


def freeze_export():
    with contextlib.chdir("modules"):
        program, checkpoint = "../programs/released_layers.nest", "../checkpoint"
        nestc("export", program, "--checkpoint", checkpoint, "-o", "../export")
    save_file(replay.exported_outputs(FROZEN / "export"), "results/export.safetensors")


def freeze_docs():
    """A page keeps its programs and its Python. Those with no Python are left out."""
    for page in [RELEASE / "README.md", *RELEASE.glob("docs/*.md")]:
        blocks = replay.BLOCK.findall(page.read_text())
        if page.name == "checkpoints.md":
            blocks.insert(0, ("nest", (RELEASE / "examples/clicks.nest").read_text()))
        if "python" in dict(blocks):
            kept = [
                f"```{kind}\n{text}```\n" for kind, text in blocks if kind in ("nest", "python")
            ]
            Path("docs", page.name).write_text("\n".join(kept))
    for page in FROZEN.glob("docs/*.md"):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            page.with_suffix(".txt").write_text(replay.printed_by(page, nestc))


def freeze_digests():
    files = sorted(path for path in Path().rglob("*") if path.is_file())
    lines = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file}\n" for file in files]
    Path("../frozen.sha256").write_text("".join(lines))


if __name__ == "__main__":
    assert Path(nestc_runtime.__file__).is_relative_to(RELEASE), "run it with the release's Python"
    with contextlib.chdir(FROZEN):
        Path("results").mkdir()
        freeze_inputs()
        for program in sorted(Path("programs").iterdir()):
            freeze_package(program.stem)
        freeze_export()
        freeze_docs()
        freeze_digests()
