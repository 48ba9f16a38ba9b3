"""A small ranker for each block, requests for it, and its scores from the padded model."""

import numpy as np
import torch
from torch.nn import functional as F

from tests.support import padded

KINDS = ("hstu", "fuxi", "transformer")
ITEMS, LONGEST, CANDIDATES, EPOCH = 50, 300, 12, 1_700_000_000


def program(
    kind="hstu",
    timed=False,
    tokens="items[history] + kinds[actions]",
    longest=LONGEST,
    floats=False,
):
    times = ", times = times, now = now" if timed else ""
    return f"""
        pipeline ranker
        input history    : ids(max = {longest})
        input actions    : {"floats" if floats else "ids"}(max = {longest})
        input times      : ids(max = {longest})
        input now        : id
        input candidates : ids(max = {CANDIDATES})
        input labels     : floats(max = {CANDIDATES})
        input user       : id
        table items (rows = {ITEMS}, dim = 8, init = normal(std = 0.3))
        table kinds (rows = 2, dim = 8, init = normal(std = 0.3))
        graph {{
          tokens = {tokens}
          state  = {kind}(tokens, layers = 2, heads = 2, candidates = items[candidates]{times})
          logit  = linear(state, 1)
        }}
        loss   bce(logit, labels)
        output click = sigmoid(logit)
        train {{ batch = 12, sparse = sgd(lr = 0.5), dense = sgd(lr = 0.05) }}
    """


def sample(events, candidates=5, seed=0, timed=False):
    """One request's inputs. A longer history of the same seed continues a shorter one."""
    history, actions, gaps = np.random.default_rng(seed).integers(ITEMS, size=(events, 3)).T
    chosen = np.random.default_rng([seed, events]).integers(ITEMS, size=candidates)
    inputs = {"history": history, "actions": actions % 2, "candidates": chosen}
    if timed:
        inputs["times"] = EPOCH + (gaps**2).cumsum()
        inputs["now"] = np.array([inputs["times"].max(initial=EPOCH) + 77])
    return {name: np.ascontiguousarray(values) for name, values in inputs.items()}


def labelled(*arguments):
    inputs = sample(*arguments)
    return inputs | {"labels": (inputs["candidates"] % 2).astype(np.float32)}


def batch_of(samples):
    def column(name):
        values = torch.from_numpy(np.concatenate([each[name] for each in samples]))
        lengths = torch.tensor([len(each[name]) for each in samples])
        return values if name in ("now", "user") else (values, lengths)

    return {name: column(name) for name in samples[0]}


def logits(kind, weights, inputs):
    """Runs the padded model once for each candidate, on the history with it as the last token."""
    given = {name: torch.as_tensor(values) for name, values in inputs.items()}
    items, count = weights["items.weight"], len(given["candidates"])
    history = items[given["history"]] + weights["kinds.weight"][given["actions"]]
    x = torch.cat([history.expand(count, -1, -1), items[given["candidates"], None]], 1)
    times = torch.cat([given["times"], given["now"]]).expand(count, -1) if "now" in given else None
    state = padded.states(kind, weights, x, 2, times, len(weights["state.positions"]) - 1)[:, -1]
    return F.linear(state, weights["logit.weight"], weights["logit.bias"])
