"""Hand-written plans, from the command line to the runtime."""

import importlib
import json
import sys
from pathlib import Path

import pytest

from nestc_runtime.errors import PlanError
from nestc_runtime.model.package import LoadedPackage
from nestc_runtime.plan import Kind, format_plan, read_plan
from tests.support.plans import golden_plan

BY_HAND = Path(__file__).parents[2] / "examples" / "plans" / "dual_buffer.plan"
WITH_MODULE = 'b = batch_norm(click, group = 4)\ny = module("towers:Tower", b, out = 1)\n'


def write(form):
    Path("mine.plan").write_text(format_plan(golden_plan(form)))


def test_deleting_any_wait_line_is_refuted_and_the_suggested_line_mends_it(nestc):
    lines = format_plan(golden_plan("ahead2_micro2")).splitlines()
    for wait in (line for line in lines if line.startswith("wait")):
        kept = [line for line in lines if line != wait]
        Path("cut.plan").write_text("\n".join(kept))
        result = nestc("prove cut.plan --json")
        assert (result.status, result.json["proved"]) == (1, False)
        counterexample = result.json["counterexample"]
        assert all(e["operation"] in kept[e["line"] - 1] for e in counterexample["order"])
        Path("cut.plan").write_text("\n".join([*kept, counterexample["missing_wait"]]))
        assert nestc("prove cut.plan --json").json["proved"] is True


def test_compile_uses_the_plan_and_proof_json_says_what_prove_says(nestc):
    assert nestc(f"compile tiny.nest -o out --plan {BY_HAND}").status == 0
    assert read_plan(Path("out/tiny/schedule.plan")).operations == read_plan(BY_HAND).operations
    nestc("compile tiny.nest -o own")
    carried = json.loads(Path("own/tiny/proof.json").read_text())
    del carried["plan_sha256"]
    assert carried | {"warnings": []} == nestc("prove tiny.nest --json").json


@pytest.mark.parametrize(
    ("form", "setting", "cause"),
    [
        ("ahead1", "--set clip_norm=1", "no `norm` operation"),
        ("ahead1", "--set groups=2", "no `merge` operation"),
        ("ahead1", "--set shard=replicated", "no `merge` operation"),
        ("resident", "--set store=memory", "the program needs `tables cached`"),
        ("stale1", "", "can read a stale row"),
        ("ahead1_micro2_stale2", "--set staleness=1", "can read a stale row"),
    ],
)
def test_a_plan_that_is_right_alone_but_not_for_the_program(nestc, form, setting, cause):
    write(form)
    assert nestc("prove mine.plan").status == 0
    result = nestc(f"compile tiny.nest -o out --plan mine.plan {setting}")
    assert result.status == 1
    assert cause in result.err
    assert not Path("out").exists()


def test_a_program_may_ask_for_the_staleness_of_its_plan(nestc):
    write("stale1")
    assert nestc("compile tiny.nest -o out --plan mine.plan --set staleness=1").status == 0


@pytest.mark.parametrize("kind", [Kind.PREFETCH, Kind.GRADIENTS, Kind.STEP, Kind.WRITEBACK])
def test_a_plan_must_do_all_the_work(nestc, kind):
    lines = format_plan(golden_plan("serial")).splitlines()
    Path("mine.plan").write_text("\n".join(x for x in lines if not x.startswith(f"  {kind}")))
    result = nestc("compile tiny.nest -o out --plan mine.plan --json")
    assert (result.status, result.json["proved"]) == (1, False)


def test_a_mistake_in_a_plan_shows_its_place(nestc):
    Path("mine.plan").write_text("# mine\nretreive[t] on store\n")
    result = nestc("prove mine.plan")
    assert result.status == 1
    assert "mine.plan:2:1" in result.err
    assert "did you mean `retrieve`?" in result.err
    assert "edit mine.plan" in nestc("prove mine.plan --set lookahead=2").err


def test_nothing_that_a_plan_names_reaches_the_packages_code(nestc):
    text = BY_HAND.read_text().replace("dual_buffer", "__import__").replace("flush", "exec")
    Path("mine.plan").write_text(f'# """; import planted  {{{{ 6 * 7 }}}}\n{text}')
    nestc("compile tiny.nest -o odd --plan mine.plan")
    nestc(f"compile tiny.nest -o plain --plan {BY_HAND}")
    odd, plain = ({p.name: p.read_text() for p in Path(f).glob("*/*")} for f in ("odd", "plain"))
    assert {name for name in plain if odd[name] != plain[name]} == {"schedule.plan", "proof.json"}
    assert not any("planted" in text or "__import__" in text for text in odd.values())


def test_separability_is_proved_or_listed_as_an_assumption(nestc, program):
    assert "no dense operation mixes samples" in nestc(f"prove {BY_HAND}").out
    program.write_text(
        program.read_text().replace("graph {", "graph {\n" + WITH_MODULE) + "loss mse(y, click)\n"
    )
    proof = nestc("prove tiny.nest --json").json
    assert "runs of 4" in proof["obligations"]["separability"]
    assert proof["assumptions"][-1].startswith("`towers:Tower` treats each sample alone")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("users[user]", "batch_norm(users[user])", "it mixes samples"),
        ("adagrad(lr = 0.1)", "sgd(lr = 0.1, momentum = 0.9)", "rows that the batch does not use"),
        ("adagrad(lr = 0.1)", "adagrad(weight_decay = 0.1)", "rows that the batch does not use"),
    ],
)
def test_a_program_that_no_plan_could_train_exactly(nestc, program, old, new, cause):
    program.write_text(program.read_text().replace(old, new))
    result = nestc("prove tiny.nest")
    assert result.status == 1
    assert cause in result.err


@pytest.fixture
def package(nestc, program, monkeypatch):
    program.write_text(program.read_text().replace("pipeline tiny", "pipeline tampered"))
    nestc("compile tiny.nest -o out")
    monkeypatch.syspath_prepend("out")
    yield importlib.import_module("tampered")
    for name in [name for name in sys.modules if name.startswith("tampered")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("file", "edit", "cause"),
    [
        ("schedule.plan", lambda text: text.replace("wait", "# wait", 1), "does not match"),
        ("schedule.plan", lambda text: text.replace("cache 2", "cache 1"), "does not match"),
        ("schedule.plan", lambda text: "", "does not match"),
        ("proof.json", lambda text: text[:-9], "missing or damaged"),
        ("proof.json", lambda text: "{}", "missing or damaged"),
    ],
)
def test_the_runtime_refuses_a_plan_that_is_not_the_one_proved(package, file, edit, cause):
    path = Path("out/tampered", file)
    path.write_text(edit(path.read_text()))
    with pytest.raises(PlanError, match=cause):
        package.Trainer()


def test_the_runtime_allows_comments_and_other_line_ends(package):
    path = Path("out/tampered/schedule.plan")
    plan = read_plan(path)
    path.write_bytes(b"# reviewed\r\n" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert LoadedPackage.named("tampered", "host").plan == plan
