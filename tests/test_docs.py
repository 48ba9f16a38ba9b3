"""Every shipped program, plan and snippet works. docs/development.md gives the conventions."""

import importlib
import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from nestc.cli import app
from nestc_runtime.data import generated
from tests.support.commands import run_ranks_here
from tests.support.marks import slow_after

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PROGRAMS = sorted([*ROOT.glob("examples/**/*.nest"), *ROOT.glob("benchmarks/programs/*.nest")])
PLANS = sorted(ROOT.glob("examples/**/*.plan"))
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def relative(path):
    return path.relative_to(ROOT).as_posix()


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """A folder with the examples, where `nestc train` takes three steps in this process."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    run_ranks_here(monkeypatch)
    monkeypatch.setattr(generated, "TRAINING_STEPS", 3)
    monkeypatch.setattr(generated, "HELD_OUT_STEPS", 4)  # for both classes under a mask
    monkeypatch.setattr(sys, "path", [str(tmp_path), str(tmp_path / "build"), *sys.path])


def forget_generated_packages():
    """Several pages and tests have a package of one name."""
    packages = {
        name.removesuffix(".kernels_host")
        for name in sys.modules
        if name.endswith(".kernels_host") and not name.startswith("_nestc_")
    }
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


def nestc(*arguments):
    forget_generated_packages()
    return app.run([str(argument) for argument in arguments])


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS, ids=relative)
def test_a_program_trains(program, workplace, capfd):
    assert nestc("train", program, "--set", "train.batch=32", "--json") == 0
    report = json.loads(capfd.readouterr().out)
    assert (report["steps"], report["samples"]) == (3, 96)
    assert None not in (report["loss"], *report["metrics"].values())


@pytest.mark.parametrize("plan", PLANS, ids=relative)
def test_a_plan_is_proved_unless_it_says_that_it_is_wrong(plan, capfd):
    nestc("prove", plan, "--json")
    assert json.loads(capfd.readouterr().out)["proved"] != plan.read_text().startswith("# Wrong")


@pytest.mark.parametrize("page", slow_after(1, PAGES), ids=relative)
def test_a_page_s_blocks_run(page, workplace):
    if page.name == "torchrec.md":
        pytest.importorskip("torchrec", reason="TorchRec is not installed; .ci/torchrec runs this")
    run_blocks(BLOCK.findall(page.read_text(encoding="utf-8")))


def guide_on_kuairand(name, public_data, seed=0):
    """Runs a guide on the real files, in place of those that its first block makes up."""
    for file in ("clicks-train.csv", "clicks-test.parquet", "videos.csv"):
        shutil.copy(public_data / "kuairand" / file, file)
    text = (ROOT / "docs" / name).read_text(encoding="utf-8")
    return run_blocks(BLOCK.findall(text.replace("--seed 0", f"--seed {seed}"))[1:])


@pytest.mark.slow
def test_the_guide_s_ranker_learns_on_kuairand(public_data, workplace, capfd):
    guide_on_kuairand("ranker.md", public_data)
    print(shown := capfd.readouterr().out)
    assert float(re.search(r" auc +(\S+)", shown)[1]) > 0.718  # as with no side features


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_guide_s_towers_beat_the_most_popular_videos_on_kuairand(seed, public_data, workplace):
    assert guide_on_kuairand("retrieval.md", public_data, seed)["hit_rate"] > 0.238


def run_blocks(blocks):
    namespace = {"__name__": "__main__"}
    for language, text in blocks:
        if named := re.match(r"# ([\w-]+\.\w+)\n", text):
            Path(named[1]).write_text(text, encoding="utf-8")
        elif language == "nest" and (named := re.search(r"^pipeline (\w+)", text, re.MULTILINE)):
            Path(f"{named[1]}.nest").write_text(text, encoding="utf-8")
            assert nestc("compile", f"{named[1]}.nest", "-o", "compiled") == 0
        elif language == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                run_line(shlex.split(line, comments=True))
        elif language == "python":
            importlib.invalidate_caches()  # a folder on the path may have been made since
            exec(compile(text, "a block of the page", "exec"), namespace)
    return namespace


def run_line(words):
    match words:
        case ["nestc", *arguments]:
            assert nestc(*arguments) == 0, shlex.join(words)
        case ["make", target, *_]:
            assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=relative)
def test_a_page_s_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
