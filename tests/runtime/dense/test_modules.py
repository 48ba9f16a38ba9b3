import copy
import random
import threading

import pytest
import torch

from nestc_runtime.dense.modules import call_module, load_module
from nestc_runtime.errors import ModuleError

OURS = "tests.support.user_modules"


def tower(seed=0, statement="top"):
    return load_module(seed, statement, f"{OURS}:Tower", {"widths": [5, 4]})


def test_weights_depend_on_the_seed_and_the_statement():
    assert torch.equal(tower().out.weight, tower().out.weight)
    assert not torch.equal(tower().out.weight, tower(seed=1).out.weight)
    assert not torch.equal(tower().out.weight, tower(statement="other").out.weight)


def test_a_sound_module_is_tested_without_a_trace():
    module, twin = tower(), tower()
    arguments = [torch.randn(3, 2), (torch.randn(4, 3), torch.tensor([1, 0, 3]))]
    generator = torch.get_rng_state()
    found = call_module(module, "top", arguments, out=4)
    assert torch.equal(found, twin(*arguments))
    assert torch.equal(torch.get_rng_state(), generator)
    assert (module.calls, module.out.weight.grad) == (1, None)


@pytest.mark.parametrize("lengths", [[1, 0, 3], [0, 0]])
def test_a_module_over_tokens_cannot_change_its_argument(lengths):
    values = torch.ones(sum(lengths), 2)
    module = load_module(0, "top", f"{OURS}:Doubled")
    found = call_module(module, "top", [(values, torch.tensor(lengths))], out=2, per_token=True)
    assert torch.equal(found, values * 2)


@pytest.mark.parametrize(
    ("path", "keywords", "message"),
    [
        ("no_such_package:Net", {}, "cannot be imported.*No module named 'no_such_package'"),
        (f"{OURS}:Missing", {}, "cannot be imported.*Missing"),
        (f"{OURS}:Tower", {}, "cannot be built.*widths"),
        ("collections:Counter", {}, "must be a torch.nn.Module.*Counter"),
        ("torch.nn:Dropout", {"p": 0.1}, r"is random.*`dropout\(x, p\)`"),
        ("torch.nn:TransformerEncoderLayer", {"d_model": 4, "nhead": 1}, "is random.*top.dropout"),
        ("torch.nn:BatchNorm1d", {"num_features": 2}, "mixes samples.*`batch_norm"),
        ("torch.nn:LazyLinear", {"out_features": 2}, "has no weights yet"),
    ],
)
def test_refusals_at_construction(path, keywords, message):
    with pytest.raises(ModuleError, match=f"`top` {message}"):
        load_module(0, "top", path, keywords)


@pytest.mark.parametrize(
    ("path", "samples", "message"),
    [
        (f"{OURS}:Centred", 2, "mixes samples.*different results.*`batch_norm"),
        (f"{OURS}:Normalized", 2, "mixes samples.*not on half.*`batch_norm"),
        (f"{OURS}:Noisy", 4, "is random.*`dropout"),
        (f"{OURS}:Counting", 4, "keeps statistics: `top.seen`.*`batch_norm"),
        (f"{OURS}:Doubled", 4, r"must return .* \[4, 16\], but gave float32 of shape \[16\]"),
        ("torch.nn:MSELoss", 4, r"failed \(TypeError"),
    ],
)
def test_refusals_on_the_first_batch(path, samples, message):
    x = torch.randn(samples, 16, generator=torch.Generator().manual_seed(0))
    with pytest.raises(ModuleError, match=f"`top` {message}"):
        call_module(load_module(0, "top", path), "top", [x], out=16)


def test_only_training_tests_a_module_and_one_sample_is_enough():
    module = load_module(0, "top", f"{OURS}:Centred")
    call_module(module.eval(), "top", [torch.eye(2)], out=2)
    with pytest.raises(ModuleError, match="mixes samples"):
        call_module(module.train(), "top", [torch.ones(1, 2)], out=2)


@pytest.mark.parametrize("start", ["layer", "gate", "input"])
@pytest.mark.parametrize(
    ("habit", "message"),
    [
        ("standardizes", "mixes samples"),
        ("pairs", "mixes samples"),
        ("centres_gradients", "mixes samples.*gradients"),
        ("drops", "is random"),
        ("skips_seldom", "is random"),
        ("drops_gradients", "is random.*gradients"),
    ],
)
def test_a_fault_is_found_behind_whatever_starts_at_zero(habit, message, start):
    random.seed(0)
    module = load_module(0, "top", f"{OURS}:Hidden", {"habit": habit, "start": start})
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(0)) * (start != "input")
    with pytest.raises(ModuleError, match=f"`top` {message}"):
        call_module(module, "top", [x.requires_grad_()], out=4)


@pytest.mark.parametrize("start", ["layer", "gate", "input"])
@pytest.mark.parametrize("habit", ["normalizes", "asserts", "cancels"])
def test_a_sound_module_may_start_at_zero_and_is_left_so_though_it_cannot_be_copied(habit, start):
    module = load_module(0, "top", f"{OURS}:Hidden", {"habit": habit, "start": start})
    module.lock, before = threading.Lock(), copy.deepcopy(module.state_dict())
    x = torch.randn(64, 4).tanh() * (start != "input")
    call_module(module, "top", [x.requires_grad_()], out=4).sum().backward()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_a_compiled_graph_leaves_the_test_of_its_module_uncompiled():
    module, graphs = load_module(0, "top", f"{OURS}:Hidden", {"habit": "standardizes"}), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(lambda x: call_module(module, "top", [x], out=4), backend=backend)
    with pytest.raises(ModuleError, match="mixes samples"):
        compiled(torch.eye(4))
    assert 0 < len(graphs) < 5


def test_a_deep_module_with_many_relus_is_not_refused_for_its_rounding():
    keywords = {"d_model": 64, "nhead": 4, "dim_feedforward": 512, "dropout": 0.0}
    module = load_module(0, "top", f"{OURS}:OverFields", keywords)
    call_module(module, "top", [torch.randn(101, 256, requires_grad=True)], out=256)


def test_dropout_that_drops_nothing_is_accepted():
    module = load_module(0, "top", "torch.nn:Dropout", {"p": 0})
    assert torch.equal(call_module(module, "top", [torch.eye(2)], out=2), torch.eye(2))
