"""The text of the generated modules."""

import subprocess
import sys
from pathlib import Path

import pytest

from nestc_codegen.kernels import render_kernels, state_of
from nestc_runtime.spec import State
from tests.codegen.kernels.samples import ATTENTION, CACHED, OPTIONS, group, load

PROJECT = Path(__file__).parents[3] / "pyproject.toml"
AWKWARD = 1.2345678901234567e-101
PROGRAMS = {
    "no_tables": [],
    "no_state": [group("sgd", 8)],
    "all": [group(name, dim) for name in OPTIONS for dim in (1, 3, 128, 131, 256, 1280, 100_001)],
    "halves": [group("rowwise_adagrad", dim, "bf16") for dim in (3, 100_001)],
    "stochastic": [group(name, 1300, "fp16", "stochastic", l2=AWKWARD) for name in OPTIONS],
    "long_numbers": [
        group("adam", 300, betas=(AWKWARD, AWKWARD), eps=AWKWARD),
        group("adam", 300, betas=(0, 0), eps=1e16),
        group("rowwise_adagrad", 100_001, eps=AWKWARD),
        group("rowwise_adagrad", 100_001, eps=0),
    ],
}


@pytest.mark.parametrize("command", [["check"], ["format", "--diff"]], ids=["check", "format"])
@pytest.mark.parametrize("config", [f"--config={PROJECT}", "--isolated"], ids=["ours", "default"])
def test_generated_code_passes_ruff(command, config, tmp_path):
    for program, groups in PROGRAMS.items():
        for name, text in render_kernels(groups).items():
            (tmp_path / f"{program}_{name}").write_text(text)
    chosen = {"fp32": ATTENTION[:1], "tf32": ATTENTION[4:5], "bf16": CACHED}
    for precision, shapes in chosen.items():
        text = render_kernels(
            [], attention=shapes, precision=precision, picked_widths=[3, 100_001]
        )["kernels_triton.py"]
        (tmp_path / f"attention_{precision}.py").write_text(text)
    ruff = [sys.executable, "-m", "ruff", *command, "--no-cache", config, tmp_path]
    run = subprocess.run(ruff, cwd=PROJECT.parent, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_learning_rate_is_not_in_the_text():
    slow, fast = ([group(name, 4, lr=lr) for name in OPTIONS] for lr in (0.01, 0.5))
    assert render_kernels(slow) == render_kernels(fast)


@pytest.mark.parametrize("backend", ["host", "triton"])
def test_groups_share_kernels_unless_their_formulas_differ(backend, tmp_path):
    pytest.importorskip("triton" if backend == "triton" else "numba")
    groups = [group("adam", 4), group("sgd", 4), group("adam", 4, lr=2), group("adam", 4, eps=1)]
    adam, sgd, faster, other = map(type, load(backend, groups, tmp_path).KERNELS)
    assert adam is faster
    assert len({adam.update, sgd.update, other.update}) == 3
    assert adam.pool is sgd.pool is other.pool
    assert load(backend, [], tmp_path).KERNELS == ()


def test_state_columns():
    assert {name: state_of(group(name, 8).optimizer, 8) for name in OPTIONS} == {
        "sgd": (),
        "adagrad": (State("sum", 8, 0.1),),
        "adam": (State("exp_avg", 8), State("exp_avg_sq", 8)),
        "rowwise_adagrad": (State("sum", 1),),
        "ftrl": (State("z", 8), State("n", 8)),
    }
