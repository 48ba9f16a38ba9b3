"""`compile` and `prove`, and all of `train` that comes before a rank starts."""

import json
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from nestc.cli.output import show
from tests.support import rankers


def test_version(nestc):
    result = nestc("--version")
    assert (result.status, result.out) == (0, f"nestc {version('nestc')}\n")


def test_compile_writes_the_package_with_the_settings(nestc):
    result = nestc("compile tiny.nest -o out --set micro_batches=2 --set micro_batches=3 --json")
    assert result.status == 0
    assert (result.json["package"], result.json["micro_batches"]) == ("out/tiny", 3)
    assert json.loads(Path("out/tiny/proof.json").read_text())["proved"] is True


@pytest.mark.slow
def test_compile_loads_nothing_that_only_training_needs():
    code = (
        "import sys; from nestc.cli.app import run; status = run('compile tiny.nest -o .'.split());"
        "print(status, sorted({'torch', 'numba', 'numpy', 'pyarrow'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "0 []"


@pytest.mark.parametrize("file", ["tiny.nest", "out/tiny/schedule.plan"])
def test_prove(nestc, file):
    nestc("compile tiny.nest -o out")
    assert nestc(f"prove {file} --json").json["proved"] is True
    assert nestc(f"prove {file}").out.startswith("proved `tiny`")


@pytest.mark.parametrize(
    "command",
    [
        "prove bad.plan",
        "compile tiny.nest -o new --plan bad.plan",
        "train tiny.nest --plan bad.plan",
    ],
)
def test_a_refuted_plan_gets_a_counterexample_and_no_package(nestc, command):
    nestc("compile tiny.nest -o out")
    lines = Path("out/tiny/schedule.plan").read_text().splitlines(keepends=True)
    Path("bad.plan").write_text("".join(x for x in lines if not x.lstrip().startswith("wait")))
    result = nestc(f"{command} --json")
    assert (result.status, result.json["proved"]) == (1, False)
    assert result.json["counterexample"]
    assert result.err.startswith("error:")
    assert not Path("new").exists()


@pytest.mark.parametrize("command", ["compile -o out", "prove", "train --ranks 2"])
def test_a_wrong_program(nestc, program, command):
    program.write_text(program.read_text().replace("users[seen]", "usres[seen]"))
    result = nestc(f"{command} tiny.nest")
    assert (result.status, result.out) == (1, "")
    assert result.err.startswith("error:")
    assert "tiny.nest:8:42" in result.err
    assert "`users`" in result.err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ("prove absent.nest", 1, "absent.nest"),
        ("prove absent.plan", 1, "absent.plan"),
        ("prove .", 1, "."),
        ("prove tiny.nest --set DIN=3", 1, "DIM"),
        ("compile tiny.nest -o tiny.nest", 1, "cannot write"),
        ("train tiny.nest --data absent.csv", 1, "absent.csv: no such file"),
        ("train tiny.nest --eval absent.csv", 1, "absent.csv: no such file"),
        ("prove tiny.nest --set DIM", 2, "KEY=VALUE"),
        ("compile tiny.nest", 2, "-o"),
        ("train tiny.nest --ranks 0", 2, "--ranks"),
        ("train tiny.nest --epoch 2", 2, "--epochs"),
        ("trian tiny.nest", 2, "trian"),
    ],
)
def test_a_mistake_gives_a_status_a_message_and_one_json_object(nestc, line, status, cause):
    result = nestc(f"{line} --json")
    assert result.status == status
    assert cause in result.json["error"]
    assert result.err == f"error: {result.json['error']}\n"


def test_ranks_must_agree_with_the_users_torchrun(nestc, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    result = nestc("train tiny.nest --ranks 2 --json")
    assert (result.status, result.out) == (2, "")
    assert "torchrun has started 4" in result.err


def test_sigterm_ends_a_command_as_a_failure(nestc, monkeypatch):
    monkeypatch.setattr("nestc_dsl.load", lambda *_: signal.raise_signal(signal.SIGTERM))
    result = nestc("train tiny.nest --json")
    assert (result.status, result.json) == (1, {"error": "stopped by SIGTERM"})


def test_json_holds_no_nan(capsys):
    show("", {"loss": float("inf"), "metrics": {"auc": float("nan"), "hr": 0.5}}, as_json=True)
    wanted = '{"loss": null, "metrics": {"auc": null, "hr": 0.5}, "warnings": []}\n'
    assert capsys.readouterr().out == wanted


def test_compile_suggests_stochastic_rounding_for_bf16(nestc, tmp_path):
    text = "pipeline p; input k : id; table t (9, 2, dtype = bf16, rounding = R); loss mse(t[k], 0)"
    for rounding in ("nearest", "stochastic"):
        (tmp_path / "p.nest").write_text(text.replace("R", rounding))
        suggested = "consider `rounding = stochastic`" in nestc("compile p.nest -o out").out
        assert suggested == (rounding == "nearest")


def test_compile_says_what_a_prefix_depends_on_or_which_line_prevents_it(nestc, tmp_path):
    (tmp_path / "r.nest").write_text(rankers.program())
    assert "state: its prefix depends on history, actions," in nestc("compile r.nest -o out").out
    (tmp_path / "r.nest").write_text(
        rankers.program(tokens="items[history] + last(kinds[actions])")
    )
    found = nestc("compile r.nest -o out --json").json["prefixes"]
    assert found == {"state": {"inputs": ["history", "actions"], "cached": True}}
    (tmp_path / "r.nest").write_text(rankers.program(tokens="drop_first(items[history])"))
    shown = nestc("compile r.nest -o out").out
    assert "cannot be cached" in shown
    assert "tokens = drop_first(items[history])" in shown
