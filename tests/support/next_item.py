"""A small next-item program, and batches for it."""

import torch

ROWS, LONGEST = 60, 9
PLAIN = {"lookahead": 0, "micro_batches": 1}
NESTED = {"lookahead": 2, "micro_batches": 3, "cluster": "keys"}
BALANCED = NESTED | {"balance": "tokens"}


def program(kind, dropout=0.0, negatives="", timed=True):
    times = ", times = drop_last(times)" if timed else ""
    return f"""
        pipeline next_item
        input history : ids(max = {LONGEST})
        input times   : ids(max = {LONGEST})
        table items (rows = {ROWS}, dim = 8, init = normal(std = 0.3))
        graph {{
          past  = drop_last(history)
          next  = drop_first(history)
          state = {kind}(items[past], layers = 2, heads = 2, dropout = {dropout}{times})
        }}
        loss sampled_softmax(state, items, next, negatives = 16, temperature = 0.5{negatives})
        metric hits = hit_rate(last(state), items, last(next), k = 5, exclude = past)
        output user = last(state)
        train {{ batch = 32, sparse = sgd(lr = 0.5), dense = sgd(lr = 0.05) }}
    """


def batch_of(lengths, seed=0):
    random, lengths = torch.Generator().manual_seed(seed), torch.as_tensor(lengths)
    ids, gaps = torch.randint(ROWS, (2, int(lengths.sum())), generator=random)
    return {"history": (ids, lengths), "times": (1_700_000_000 + (gaps**2).cumsum(0), lengths)}
