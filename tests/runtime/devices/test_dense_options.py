"""The options of `train`, on the virtual device's Triton kernels."""

from functools import cache
from itertools import islice
from pathlib import Path

import pytest
import torch

import nestc_dsl
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.settings import TRAIN
from nestc_runtime.data.generated import GeneratedData
from nestc_runtime.data.shares import Share
from nestc_runtime.dense.precision import allowing_tf32
from nestc_runtime.devices import VirtualDevice
from tests.support import production, reference
from tests.support.ranks import build
from tests.support.recording import Recorder

PROGRAMS = {
    name: Path(__file__).parents[2] / "codegen" / f"{name}.nest"
    for name in ("everything", "sequences", "further")
}
SETTINGS = {"batch": 4, "clip_norm": 1, "micro_batches": 1}
OPTIONS = {"autocast": {"autocast": "true", "fuse": "true"}, "tf32": {"tf32": "true"}}
COMPILED = """
    pipeline compiled
    input history : ids(max = 3)
    input counts  : floats(3)
    input label   : float
    table items (rows = 9, dim = 4, init = normal(std = 1))
    graph {
      scaled = batch_norm(counts, group = 4)
      bottom = linear(scaled, 4)
      states = hstu(items[history])
      logit  = dot_interaction(bottom, sum(states))
    }
    loss bce(logit, label)
"""


def losses(package, batches=None, device=lambda: VirtualDevice(kernels="host")):
    with package.Trainer(device=device()) as trainer:
        generated = GeneratedData(trainer.spec, Share(4, 0, 1, 1), seed=0).batches()
        return [float(step.loss) for step in trainer.train(batches or islice(generated, 2))]


@cache
def exact_losses(name):
    return losses(build(PROGRAMS[name].read_text(), **SETTINGS), device=lambda: "cpu")


@pytest.fixture
def graphs(monkeypatch):
    """What Dynamo captures. They are run as they are: inductor takes a minute for each."""
    captured, real = [], torch.compile

    def capture(graph, _):
        captured.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, dynamic, options: real(f, dynamic=dynamic, backend=capture)
    )
    yield captured
    if captured:
        torch._dynamo.reset()


def test_the_cases_hold_every_operation_of_training_and_every_option():
    used = {node.op for path in PROGRAMS.values() for node in nestc_dsl.load(path).nodes}
    used |= {x for x in ("bucketize", "hash_cross") if x in PROGRAMS["further"].read_text()}  # ids
    trained = ("function", "operator", "loss")
    assert {name for name, operation in OPERATIONS.items() if operation.role in trained} <= used
    assert {option.name for option in TRAIN} <= {*SETTINGS, "compile"}.union(*OPTIONS.values())


@pytest.mark.slow
@pytest.mark.filterwarnings("error::nestc_runtime.errors.DeviceWarning")
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_an_option_changes_training_by_its_rounding_alone(name, option):
    """The second loss shows the first step's gradients."""
    pytest.importorskip("triton")
    settings = SETTINGS | OPTIONS[option]
    found = losses(build(PROGRAMS[name].read_text(), **settings), device=VirtualDevice)
    if "autocast" in settings:
        assert found == pytest.approx(exact_losses(name), rel=2**-8)
    assert (found == pytest.approx(exact_losses(name), rel=1e-5)) == ("autocast" not in settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_compile_changes_no_operation(name, graphs):
    found = losses(build(PROGRAMS[name].read_text(), compile="true", **SETTINGS))
    assert graphs
    assert found == pytest.approx(exact_losses(name), rel=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning", "ignore:The .grad attribute")  # torch hides it
def test_compile_keeps_parity_around_batch_norm_and_kernels_with_no_warning(graphs):
    pytest.importorskip("triton")
    found = losses(build(COMPILED, compile="true", **SETTINGS), device=VirtualDevice)
    assert graphs
    assert found == pytest.approx(losses(build(COMPILED, **SETTINGS)), rel=1e-5)


def test_tf32_is_on_for_both_passes_of_training_and_for_nothing_else(monkeypatch):
    pytest.importorskip("triton")
    allowed, dispatch = set(), Recorder.__torch_dispatch__

    def noting(recorder, operation, *given):
        if operation.overloadpacket.__name__ in ("mm", "addmm"):
            allowed.add(torch.backends.cuda.matmul.allow_tf32)
        return dispatch(recorder, operation, *given)

    monkeypatch.setattr(Recorder, "__torch_dispatch__", noting)
    Recorder(monkeypatch).watch_dense_passes(monkeypatch)
    batches = reference.global_batches(1)
    with build(reference.program(), tf32="true").Trainer(device="cpu") as trainer:
        list(trainer.train(batches))
        assert allowed == {True}
        assert not torch.backends.cuda.matmul.allow_tf32
        allowed.clear()
        list(trainer.predict(batches))
        assert allowed == {False}


def test_a_caller_s_own_tf32_stays_on():
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = True  # monkeypatch would try to delete it afterwards
    try:
        with allowing_tf32(True):
            pass
        assert matmul.allow_tf32
    finally:
        matmul.allow_tf32 = False


@pytest.mark.slow
def test_autocast_changes_the_production_model_only_by_bfloat16s_rounding():
    def trained(on):
        package = build(production.MODEL, batch=8, autocast=on)
        with package.Trainer(device=VirtualDevice(kernels="host")) as trainer:
            generated = GeneratedData(trainer.spec, Share(8, 0, 1, 1), seed=0).batches()
            return [float(step.loss) for step in trainer.train(islice(generated, 3))]

    exact, rounded = trained("false"), trained("true")
    assert rounded == pytest.approx(exact, rel=2**-8)
    assert rounded != pytest.approx(exact, rel=1e-6)


@pytest.mark.slow
def test_a_compiled_graph_trains_alike_and_is_not_compiled_again(graphs):
    batches = reference.global_batches(8)
    expected = losses(build(reference.program()), batches[:3])  # first: a build reloads the package
    package = build(reference.program(), compile="true")
    found, at_first = losses(package, batches[:3]), len(graphs)
    assert found == pytest.approx(expected, abs=1e-6)
    losses(package, batches)
    assert len(graphs) == at_first > 0
