"""A model of many tasks and two towers, as `.nest` text and by hand, for `reference.Reference`.

It has the reference's inputs and tables, and imports nothing of nestc.
"""

import torch
from torch import nn
from torch.nn import functional as F

from tests.support import reference

GROUP = 4
MODEL = f"""{reference.MODEL.partition("graph {")[0]}
graph {{
  me      = users[user] + tags[bucketize(price, [-0.5, 0.1, 1])]
  latest  = hash_cross(last(history), item, n = 17)
  topic   = mean(tags[hash_cross(topics, user, n = 17)]) + tags[latest]
  past    = items[history]
  target  = items[item]
  focus   = softmax(dot(past, target) + (history == item), over = tokens)
  summary = concat(sum(past * focus), max(past), log(1 + length(history)), me, topic)
  gate    = softmax(linear(summary, 2))
  expert  = sqrt(abs(linear(summary, 6)) + 1)
  mixed   = slice(gate, 0, 1) * expert + slice(gate, 1, 2) * softplus(target)
  query   = linear(mixed, 3) * 2
  key     = linear(target, like = query) + 1
  logit   = linear(clamp(normalize(mixed) * 2, 0.5, 1) + exp(stop_gradient(target)), 1)
  guess   = relu(linear(past, like = query))
}}

loss click = bce(logit, price > 0, sample_weight = where(user < 9, 1, 0.5))
loss given = mse(logit, price / label, mask = label, weight = 0.25)
loss guess = average(guess * price, mask = (history != 3) * label, sample_weight = focus)
loss class = cross_entropy(query, bucketize(item, [10, 25]), mask = length(topics) > 1)
loss in_batch_softmax(query, key, group = {GROUP}, ids = item, log_q = price, temperature = 0.5)

output logit = logit
"""


def split_mix(key):
    mask = 2**64 - 1
    key = (key + 0x9E3779B97F4A7C15) & mask
    key = ((key ^ key >> 30) * 0xBF58476D1CE4E5B9) & mask
    key = ((key ^ key >> 27) * 0x94D049BB133111EB) & mask
    return key ^ key >> 31


def crossed(ids, n):
    key = ids[0] % 2**64
    for other in ids[1:]:
        key = split_mix(key) ^ other % 2**64
    return split_mix(key) % n


def mean_of(terms):
    return terms.sum() / max(len(terms), 1)


class Model(nn.Module):
    """Works on one sample at a time."""

    def __init__(self):
        super().__init__()
        for table, dim in {"users": 4, "tags": 4, "items": 6}.items():
            self.add_module(table, nn.Embedding(reference.ROWS[table], dim, sparse=True))
        self.gate, self.expert = nn.Linear(21, 2), nn.Linear(21, 6)
        self.query, self.logit = nn.Linear(6, 3), nn.Linear(6, 1)

    def forward(self, batch):
        """Logits, queries and keys for the samples; guesses and their weights for the tokens."""
        lists = (batch[name][0].split(batch[name][1].tolist()) for name in ("topics", "history"))
        samples = map(self._sample, batch["user"], batch["item"], batch["price"], *lists)
        return [torch.cat(parts) for parts in zip(*samples, strict=True)]

    def _sample(self, user, item, price, topics, history):
        band = sum(bound <= price for bound in (-0.5, 0.1, 1))
        pairs = torch.tensor([crossed([t, int(user)], 17) for t in topics.tolist()]).long()
        latest = torch.tensor(crossed([int(history[-1:].sum()), int(item)], 17))
        topic = self.tags(pairs).sum(0) / max(len(topics), 1) + self.tags(latest)
        past, target = self.items(history), self.items(item)
        focus = (past @ target + (history == item)).softmax(0)
        largest = past.amax(0) if len(past) else torch.zeros(6)
        length = torch.tensor([1.0 + len(history)]).log()
        me = self.users(user) + self.tags(band)
        summary = torch.cat([focus @ past, largest, length, me, topic])
        gate = self.gate(summary).softmax(0)
        mixed = gate[0] * (self.expert(summary).abs() + 1).sqrt() + gate[1] * F.softplus(target)
        logit = self.logit((F.normalize(mixed, dim=0) * 2).clamp(0.5, 1) + target.detach().exp())
        query, key = self.query(mixed) * 2, self.query(target) + 1
        return logit, query[None], key[None], self.query(past).relu() * price, focus

    def loss(self, batch):
        logits, queries, keys, guesses, focus = self(batch)
        price, item, kept = batch["price"], batch["item"], batch["label"] != 0
        history, lengths = batch["history"]
        weights = torch.where(batch["user"] < 9, 1, 0.5)
        classes = F.cross_entropy(queries, (item >= 10).long() + (item >= 25), reduction="none")
        runs = zip(*(x.split(GROUP) for x in (queries, keys, item, price)), strict=True)
        return (
            F.binary_cross_entropy_with_logits(logits, (price > 0).float(), weights)
            + 0.25 * mean_of((logits[kept] - price[kept]).square())
            + mean_of((guesses.mean(1) * focus)[(history != 3) & kept.repeat_interleave(lengths)])
            + mean_of(classes[batch["topics"][1] > 1])
            + torch.cat([in_batch_terms(*run) for run in runs]).mean()
        )


def in_batch_terms(queries, keys, ids, log_q):
    logits = F.cosine_similarity(queries[:, None], keys[None], dim=2) / 0.5 - log_q
    repeats = (ids[:, None] == ids) & ~torch.eye(len(ids), dtype=torch.bool)
    logits = logits.masked_fill(repeats, -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(ids)), reduction="none")
