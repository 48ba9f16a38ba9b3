"""Every refusal, word for word. Each case follows a valid program, unless it is a whole one."""

import pytest

from nestc_dsl import ProgramError, parse
from tests.support.nest_text import program_with


def graph(*expressions):
    return [f"graph {{ y = {expression} }}" for expression in expressions]


def block(name, *entries):
    return [f"{name} {{ {entry} }}" for entry in entries]


def table(*options):
    return [f"table t (rows = 9, dim = 2, {option})" for option in options]


CASES = {
    "metrics": [
        "metric m = auc(label, label, by = label)",
        "loss bce(label, -1)",
        "metric m = ne(label, label, by = user)",
        "metric m = calibration(items[user], label)",
        "metric m = auc(label, label, mask = dot(items[user], items[user]))",
        "graph { y = top_k(items[user], items, 3) }",
        "output y = top_k(items[user], items)",
        "output y = top_k(label, items, 3)",
        "output y = top_k(items[user], items, 1000)",
        "output y = top_k(items[user], items, 3, exclude = user)",
    ],
    "syntax": [
        "tabel t (rows = 1, dim = 1)",
        "y = relu(label)",
        "= 3",
        "// a comment",
        "input x float",
        "input : float",
        "const N",
        "const N =",
        "const N = 1 2",
        "const N = 10k",
        "const N = 1 % 2",
        "const N = \u201cone\u201d",
        "const N = \x1b[0m",
        "const N = 'one",
        "table t rows = 1",
        "table t (rows = 1 dim = 1)",
        "table t (rows = 100,000, dim = 1)",
        "input c{1} : id",
        "graph {\n\ty = relu(linear(label, 4)\n\tz = y\n}",
        "graph {\n  y = label",
        "graph { y = label) }",
        "graph { y = label z = label }",
        "graph { relu(label) }",
        "train batch = 8",
    ],
    "names": [
        "pipeline other",
        "input user : float",
        "const label = 1",
        "graph {\n  y = label\n  y = relu(y)\n}",
        "table items (rows = 1, dim = 1)",
        "output y = label\noutput y = label",
        "metric m = auc(label, label)\nmetric m = auc(label, label)",
        "graph {\n  y = relu(z)\n  z = label\n}",
        "graph { items = linear(counts, 2) }",
        *graph("lable", "itms[user]", "label[user]", "items", "items(user)", "rellu(label)"),
        *graph("bce(label, label)", "lookup(user)", "linear(layer_norm(counts), 2)"),
        "loss bce(linear(counts, 1), label)",
        "loss bse(label, label)",
        "loss auc(label, label)",
        "loss 0.5 * bce(label, label)",
        "metric m = label",
    ],
    "constants": [
        "const DIM = 4\nconst N = dim",
        "const A = B + 1\nconst B = A",
        "const N = label",
        "const N = relu(1)",
        "const N = 'a' + 1",
        "const N = 1 / (2 - 2)",
        "const N = (-1) ** 0.5",
        "const N = [[1]]",
        *graph("label / 0", "label ** 2", "label + true"),
    ],
    "ranges": [
        "input c{3..1} : id",
        "input c{1..2.5} : id",
        "input c{1..N} : id",
        "const N = M{1..2}",
        "train { batch{1..2} = 8 }",
        "input c{1..3} : id\ntable t{1..2} (9, 2)\ngraph { y = concat(t{1..2}[c{1..3}]) }",
        "input x{1..3} : float\ngraph { y{1..2} = concat(x{1..3}) }",
        "input x{1..3} : float\ngraph { y = concat(x{1..4}) }",
        *graph("relu(x{1..3})", "t{1..3}[user]"),
    ],
    "arguments": [
        *graph("relu()", "relu(label, 2)", "fm(counts)", "linear(counts)", "linear(counts, 0)"),
        *graph("linear(counts, 2.5)", "linear(counts, label)", "linear(counts, 2, n = 2)"),
        *graph("linear(n = 2, counts)", "cross(counts, layer = 2)", "concat(counts, dim = 1)"),
        *graph("dropout(counts, p = 0.1, p = 0.2)", "dropout(counts, 1)", "mlp(counts, 4)"),
        *graph("mlp(counts, [])", "batch_norm(counts)", "batch_norm(counts, group = 1)"),
        *graph("module('a.b:C', counts)", "module('a.b:C', out = 1)"),
        *graph("module('a.b', counts, out = 1)", "module('os:system(1)', counts, out = 1)"),
        *graph("module('a:C', counts, out = 1, per = tokn)"),
        *graph("module('a:C', counts, out = 1, mask = label)"),
        "loss bce(label, label, weight = -1)",
        "loss bce(label, label, weight = 1 + label)",
    ],
    "shapes": [
        *graph("counts + items[user]", "dot(counts, items[user])", "fm(counts, counts, label)"),
        *graph("user + 1", "concat(counts, history)", "relu(2)", "items[label]"),
        *graph("sum(counts)", "last(user)", "drop_first(last(history))"),
        *graph("items[history] * items[drop_last(history)]"),
        *graph("module('a:C', counts, out = 1, per = token)"),
        "output y = user",
        "loss bce(counts, label)",
        "loss bce(label, user)",
        "loss bce(1, 1)",
        "loss cross_entropy(counts, label)",
        "loss cross_entropy(label, user)",
        "loss cross_entropy(items[history], user)",
        "metric m = auc(counts, counts)",
        "input c : id(hash = 101)\ngraph { y = items[c] }",
        "input c : id(missing = 100)\ngraph { y = items[c] }",
        "input c : id(hash = 4)\nloss cross_entropy(counts, c)",
    ],
    "operations": [
        *graph(
            "0 < label < 1", "user == label", "user < 1.5", "user < 1e30", "counts < items[user]"
        ),
        "input c : id(hash = 9)\ngraph { y = c == 3 }",
        "input c : id(hash = 9)\ngraph { y = user != c }",
        *graph("where(user, 1, 0)", "where(label, counts, items[user])", "detach(counts)"),
        *graph("clamp(label)", "clamp(label, 2, 1)", "slice(counts, 2, 2)", "slice(counts, 1, 4)"),
        *graph("softmax(counts, over = tokens)", "softmax(dot(items[history], items[user]))"),
        *graph("max(counts)", "max(label, 0)", "length(user)"),
        *graph("bucketize(label, [1, 3, 2])", "bucketize(label, [])", "bucketize(counts, [1])"),
        *graph("bucketize(label / 2, [1])", "bucketize(user, [0.5])", "hash_cross(user, n = 9)"),
        *graph("hash_cross(user, label, n = 9)", "items[hash_cross(user, user, n = 101)]"),
        *graph("last(hash_cross(user, history, n = 9))"),
        "table t (rows = 2, dim = 2)\ngraph { y = t[bucketize(label, [1, 2])] }",
    ],
    "sharing": [
        *(
            f"graph {{\n  first = relu(linear(counts, 2))\n  y = {expression}\n}}"
            for expression in (
                *("linear(label, 2, like = first)", "linear(counts, 3, like = first)"),
                *("mlp(counts, [2], like = first)", "relu(counts, like = first)"),
                *("linear(counts, like = frist)", "linear(counts, like = y)"),
                "linear(counts, like = 3)",
            )
        ),
        "graph { a = hstu(items[history]); y = hstu(items[tags], times = tags, like = a) }",
        "input c : ids(max = 9)\ngraph { a = hstu(items[history]); y = hstu(items[c], like = a) }",
        "graph { a = module('a:C', label, out = 1); y = module('a:C', label, k = 2, like = a) }",
    ],
    "losses": [
        "loss a = mse(label, 1)\nloss a = mse(label, 0)",
        "loss bce(label, label, pos_weight = 2)",
        *(f"loss mse(label, 1, sample_weight = {x})" for x in ("counts", "user", "tags > 0")),
        "loss mse(items[history], 1, sample_weight = drop_last(history) > 0)",
        "loss mse(label, 1, mask = dot(items[user], items[user]) > 0)",
        "graph { y = linear(counts, 1) }\nloss mse(y, 1, mask = label * stop_gradient(y))",
        "loss mse(label, 1, mask = dropout(label))",
        "loss in_batch_softmax(counts, counts)",
        "loss in_batch_softmax(counts, items[user], group = 4)",
        "loss in_batch_softmax(items[user], items[history], group = 4)",
        "loss in_batch_softmax(counts, counts, group = 4, ids = label)",
    ],
    "settings": [
        *(f"input x : {kind}" for kind in ("flaot", "3", "ids", "floats", "float(hash = 4)")),
        "input x : id(missing = -1)\ngraph { y = items[x] }",
        "table t (rows = 9)",
        *table("dims = 2", "init = norml", "init = uniform(1, -1)", "shard = row"),
        *block("train", "bach = 8", "lookahead = 1", "batch = 8, batch = 9", "batch = 0"),
        *block("train", "clip_norm = 0", "dense = adm", "dense = rowwise_adagrad", "dense = 0.1"),
        *block("train", "dense = adam(lr = -1)", "dense = adam(betas = [0.9, 1])"),
        *block("train", "dense = sgd(nesterov = true)", "dense = adam(amsgrad = 1)"),
        *block("train", "sparse = adamw", "sparse = sgd(momentum = 0.9)"),
        *block("train", "sparse = adam(weight_decay = 0.01)", "sparse = adagrad(eps = 0)"),
        *table("rounding = stochastic", "optimizer = ftrl", "optimizer = sgd(l2 = -1)"),
        *block("train", "lr_schedule = cosine(10, warmup = 10)"),
        *block("schedule", "cluster = key", "micro_batches = 0", "balance = token"),
    ],
    "sequences": [
        *graph("hstu(items[user])", "fuxi(items[history], heads = 3)"),
        *graph("hstu(items[history], times = label)", "hstu(items[history], hidden = 8)"),
        *graph("transformer(items[drop_last(history)], times = history)"),
        "input when : ids(max = 8, hash = 9)\ngraph { y = hstu(items[history], times = when) }",
        *(
            f"loss sampled_softmax({arguments})"
            for arguments in (
                "items[history], items[tags], tags",
                "items[history], itmes, tags",
                "items[history], items, user",
                "items[user], items, label",
                "counts, items, user",
                "items[user], items, user, share = targets",
                "items[user], items, user, group = 4, share = logits",
                "items[user], items, user, pool = 64",
            )
        ),
        "table t (rows = dynamic, dim = 4)\nloss sampled_softmax(items[user], t, user)",
        "metric m = hit_rate(items[history], items, user)",
        "metric m = ndcg(items[user], items, history)",
        "metric m = ndcg(items[user], items, user, exclude = user)",
    ],
    "unsupported": [
        *table("dtype = fp8"),
    ],
    "storage": [
        "table t (rows = dynamc, dim = 2)",
        "table t (rows = dynamic, dim = 2, store = device)",
        "table t (rows = dynamic, dim = 2, evict_after = 0)",
        "table t (rows = dynamic, dim = 2, frozen, evict_after = 5)",
        "table t (rows = dynamic, dim = 2, evict_after = 2); schedule { staleness = 2 }",
        *table("evict_after = 5", "frozen, frozen = false", "init = file", "init = file(3)"),
    ],
    "limits": [
        "#" * 1_000_000,
        "const N = " + "1+" * 50_000 + "1",
        "const N = " + "(" * 33 + "1" + ")" * 33,
        "const " + "N" * 129 + " = 1",
        "const N = [" + "1," * 1001 + "]",
        "const N = " + "9" * 5000,
        "const N = 1e39",
        "const N = 2 ** 63",
        "const N = 9 ** 9_999_999_999",
        "input c{0..10_000} : id",
        *graph("concat(a{1..10_000} + concat(b{1..10_000}))"),
        "input wide : floats(2 ** 24)\ngraph { y = concat(wide, label) }",
        *block("schedule", "lookahead = 17", "micro_batches = 257", "staleness = 9"),
    ],
}
WHOLE_PROGRAMS = [
    "",
    "input x : float",
    "pipeline demo",
    "pipeline my-model",
    *(f"pipeline {name}" for name in ("class", "__main__", "random", "torch", "nestc_runtime")),
]
OVERRIDES = [
    {"micro-batches": "2"},
    {"dim": "2"},
    {"batch": "many"},
    {"batch": ""},
    {"batch": "8 8"},
    {"lookahead": "-1"},
    {"sparse": "sgd(lr=0.1"},
    {"sparse": "sgd(rate=0.1)"},
    {"DIM": "0"},
]


def refusal(compile_, *arguments, **overrides):
    with pytest.raises(ProgramError) as caught:
        compile_(*arguments, **overrides)
    return f"{caught.value}\n"


@pytest.mark.parametrize("kind", CASES)
def test_wrong_statements(kind, golden):
    messages = [refusal(program_with, text) for text in CASES[kind]]
    golden(f"diagnostics/{kind}.txt", "\n".join(messages))


def test_wrong_programs(golden):
    messages = [refusal(parse, text, "demo.nest") for text in WHOLE_PROGRAMS]
    golden("diagnostics/programs.txt", "\n".join(messages))


def test_wrong_overrides(golden):
    text = "const DIM = 4\ntable t (rows = 9, dim = DIM)"
    messages = [refusal(program_with, text, **overrides) for overrides in OVERRIDES]
    golden("diagnostics/overrides.txt", "\n".join(messages))
