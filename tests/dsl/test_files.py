import re
from pathlib import Path

import pytest

from nestc_dsl import ProgramError, limits, load, parse
from tests.support.nest_text import PRELUDE, outline

ROOT = Path(__file__).parents[2]
PROGRAMS = sorted([*ROOT.glob("examples/*.nest"), *ROOT.glob("benchmarks/programs/*.nest")])
MANUAL = (ROOT / "docs" / "language.md").read_text(encoding="utf-8")
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_the_shipped_programs_load_with_each_node_after_its_arguments(path):
    seen = set()
    program = load(path)
    for node in program.nodes:
        assert seen.issuperset(node.args)
        seen.add(node)
    assert program.losses[0].node in seen


def test_the_manual_s_programs_compile():
    blocks = re.findall(r"```nest\n(pipeline .*?)```", MANUAL, re.DOTALL)
    assert [parse(block).name for block in blocks] == ["clicks", "dlrm", "pairs", "next_item"]


def test_the_manual_s_diagnostic_is_real():
    (clicks,) = re.findall(r"```nest\n(pipeline clicks.*?)```", MANUAL, re.DOTALL)
    with pytest.raises(ProgramError) as caught:
        parse(clicks.replace("videos[", "vidoes["), "clicks.nest")
    assert str(caught.value) in MANUAL


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "demo.nest"
    path.write_text("# caf\u00e9 \u2026\n" + PRELUDE, encoding=encoding, newline=newline)
    program = load(path)
    assert outline(program) == outline(parse(PRELUDE))
    assert str(program.span) == f"{path}:2:10"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"PAR1\x15\x04\x00\x00\xff", "is not a text file"),
        (b"\x00" * 64, "is not a text file"),
        (b"#" * (limits.FILE_BYTES + 1), "is too large"),
        (b"", "is empty"),
    ],
    ids=["parquet", "zeros", "large", "empty"],
)
def test_a_file_that_is_no_program(tmp_path, content, cause):
    path = tmp_path / "demo.nest"
    path.write_bytes(content)
    with pytest.raises(ProgramError, match=cause):
        load(path)


def test_a_file_that_cannot_be_read(tmp_path):
    with pytest.raises(ProgramError, match=r"cannot read .*absent\.nest: No such file"):
        load(tmp_path / "absent.nest")
    with pytest.raises(ProgramError, match=r"cannot read .*: Is a directory"):
        load(tmp_path)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_string_means_the_same_however_it_was_saved(tmp_path, encoding):
    text = PRELUDE + 'input paid : float(positive = ["5 €", "sí"])\nloss mse(paid, 1)\n'
    (path := tmp_path / "demo.nest").write_bytes(text.encode(encoding))
    assert load(path).inputs[-1].positive == ("5 €", "sí")
