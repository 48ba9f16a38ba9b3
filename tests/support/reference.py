"""What training means: a plain single-process PyTorch loop that imports nothing of nestc.

`program(...)` is a small model as `.nest` text, and `Reference` is the same model by hand. Give
both the same options, the same first weights and the same global batches, and compare.
"""

import itertools
from collections import deque

import torch
from torch import nn
from torch.nn import functional

ROWS = {"users": 23, "tags": 17, "items": 41}

MODEL = f"""\
pipeline parity

input user    : id
input item    : id
input topics  : ids(max = 4)
input history : ids(max = 4)
input price   : float
input label   : float

table users (rows = {ROWS["users"]}, dim = 4, init = normal(std = 0.5))
table tags  (rows = {ROWS["tags"]}, dim = 4, init = normal(std = 0.5))
table items (rows = {ROWS["items"]}, dim = 6, init = normal(std = 0.5))

graph {{
  past     = items[history]
  target   = items[item]
  interest = sum(past * sigmoid(dot(past, target)))
  hidden   = tanh(linear(concat(users[user], mean(tags[topics]), target, interest, price), 8))
  logit    = linear(hidden, 1)
  guess    = linear(past, 1)
}}

loss bce(logit, label)
loss mse(guess, price, weight = 0.25)

metric auc     = auc(logit, label)
metric logloss = logloss(logit, label)

output click   = sigmoid(logit)
output guesses = guess
"""


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters, lr, eps):
        super().__init__(parameters, {"lr": lr, "eps": eps})
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["sum"] = torch.zeros(len(weight), 1)

    @torch.no_grad()
    def step(self):
        (options,) = self.param_groups
        for weight in options["params"]:
            rows, gradient = weight.grad.indices()[0], weight.grad.values()
            squares = self.state[weight]["sum"]
            squares[rows] += gradient.square().mean(1, keepdim=True)
            weight[rows] -= options["lr"] * gradient / (squares[rows].sqrt() + options["eps"])


class Ftrl(torch.optim.Optimizer):
    """Algorithm 1 of McMahan et al. (2013)."""

    def __init__(self, parameters, lr, l1, l2, beta):
        super().__init__(parameters, {"lr": lr, "l1": l1, "l2": l2, "beta": beta})
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {"z": torch.zeros_like(weight), "n": torch.zeros_like(weight)}

    @torch.no_grad()
    def step(self):
        alpha, l1, l2, beta = (self.param_groups[0][key] for key in ("lr", "l1", "l2", "beta"))
        for weight in self.param_groups[0]["params"] if alpha else ():
            rows, gradient = weight.grad.indices()[0], weight.grad.values()
            z, n = self.state[weight]["z"], self.state[weight]["n"]
            sigma = ((n[rows] + gradient**2).sqrt() - n[rows].sqrt()) / alpha
            z[rows] += gradient - sigma * weight[rows]
            n[rows] += gradient**2
            moved = -(z[rows] - z[rows].sign() * l1) / ((beta + n[rows].sqrt()) / alpha + l2)
            weight[rows] = torch.where(z[rows].abs() <= l1, 0, moved)


# A large eps keeps Adam and Adagrad from magnifying the rounding of a gradient that cancels.
SPARSE = {
    "sgd": (torch.optim.SGD, {"lr": 0.5}),
    "adagrad": (torch.optim.Adagrad, {"lr": 0.1, "eps": 0.01}),
    "adam": (torch.optim.SparseAdam, {"lr": 0.05, "eps": 0.01}),
    "rowwise_adagrad": (RowwiseAdagrad, {"lr": 0.1, "eps": 0.01}),
    "ftrl": (Ftrl, {"lr": 0.5, "l1": 0.01, "l2": 0.1, "beta": 0.05}),
}
DENSE = {
    "sgd": (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    "adagrad": (torch.optim.Adagrad, {"lr": 0.05, "eps": 0.01, "lr_decay": 0.1}),
    "adam": (torch.optim.Adam, {"lr": 0.02, "eps": 0.01}),
    "adamw": (torch.optim.AdamW, {"lr": 0.02, "eps": 0.01, "weight_decay": 0.1}),
}


def program(sparse="sgd", dense="sgd", clip_norm=None, l2=0, model=MODEL):
    def call(name, optimizers, **more):
        options = more | optimizers[name][1]
        return f"{name}({', '.join(f'{k} = {v}' for k, v in options.items())})"

    settings = f"sparse = {call(sparse, SPARSE, l2=l2)}, dense = {call(dense, DENSE)}"
    return f"{model}\ntrain {{ {settings}, clip_norm = {clip_norm or 'none'} }}\n"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(ROWS["users"], 4, sparse=True)
        self.tags = nn.Embedding(ROWS["tags"], 4, sparse=True)
        self.items = nn.Embedding(ROWS["items"], 6, sparse=True)
        self.hidden = nn.Linear(21, 8)
        self.logit = nn.Linear(8, 1)
        self.guess = nn.Linear(6, 1)

    def forward(self, batch):
        """A logit for each sample, and a guess for each token of its history."""
        (topics, counts), (history, lengths) = batch["topics"], batch["history"]
        past, target = self.items(history), self.items(batch["item"])
        attention = (past * target.repeat_interleave(lengths, 0)).sum(1, keepdim=True).sigmoid()
        features = [
            self.users(batch["user"]),
            _sums(self.tags(topics), counts) / counts.clamp(min=1)[:, None],
            target,
            _sums(past * attention, lengths),
            batch["price"][:, None],
        ]
        return self.logit(self.hidden(torch.cat(features, 1)).tanh()), self.guess(past)

    def loss(self, batch):
        logits, guesses = self(batch)
        prices = batch["price"].repeat_interleave(batch["history"][1])
        clicks = functional.binary_cross_entropy_with_logits(logits[:, 0], batch["label"])
        return clicks + 0.25 * functional.mse_loss(guesses[:, 0], prices)


def _sums(tokens, lengths):
    samples = torch.arange(len(lengths)).repeat_interleave(lengths)
    return tokens.new_zeros(len(lengths), tokens.shape[1]).index_add(0, samples, tokens)


class Reference:
    """`lr_factor` takes the step, counted from 1. `staleness` reads rows that many steps old."""

    def __init__(
        self,
        weights,
        sparse="sgd",
        dense="sgd",
        clip_norm=None,
        staleness=0,
        lr_factor=None,
        l2=0,
        model=Model,
    ):
        self.model = model()
        self.model.load_state_dict(weights)
        named = dict(self.model.named_parameters())
        self._tables = [named.pop(f"{table}.weight") for table in ROWS]
        self._optimizers = [
            SPARSE[sparse][0](self._tables, **SPARSE[sparse][1]),
            DENSE[dense][0](named.values(), **DENSE[dense][1]),
        ]
        self._schedules = [
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: lr_factor(done + 1))
            for optimizer in self._optimizers
            if lr_factor
        ]
        self._clip_norm, self._l2 = clip_norm, l2
        self._versions = deque(maxlen=staleness + 1)
        self.norms = []  # of each step's gradients, before clipping

    def train(self, batches):
        """Returns each step's loss."""
        return [self._step(batch) for batch in batches]

    @torch.no_grad()
    def outputs(self, batch):
        logits, guesses = self.model(batch)
        return {"click": logits.sigmoid(), "guesses": (guesses, batch["history"][1])}

    @torch.no_grad()
    def metrics(self, batches):
        logits = torch.cat([self.model(batch)[0][:, 0] for batch in batches])
        labels = torch.cat([batch["label"] for batch in batches])
        margins = logits[labels == 1, None] - logits[labels == 0]
        return {
            "auc": (margins.sign().mean().item() + 1) / 2,
            "logloss": functional.binary_cross_entropy_with_logits(logits, labels).item(),
        }

    def state(self):
        """Weights and optimizer state, named as `state_of` names a trainer's."""
        state = self.model.state_dict()
        for name, parameter in self.model.named_parameters():
            for optimizer in self._optimizers:
                for key, value in optimizer.state.get(parameter, {}).items():
                    if not (key == "step" and name.removesuffix(".weight") in ROWS):
                        state[f"{name}.{key}"] = value
        return {name: value.clone() for name, value in state.items()}

    def _step(self, batch):
        self.model.zero_grad()
        self._versions.append([table.data for table in self._tables])
        self._use_rows(self._versions[0])
        loss = self.model.loss(batch)
        loss.backward()
        self._use_rows(self._versions[-1])
        self._clip()
        for table in self._tables if self._l2 else ():
            table.grad = (table.grad + self._l2 * table.data.sparse_mask(table.grad)).coalesce()
        with torch.sparse.check_sparse_tensor_invariants():
            for stepped in self._optimizers + self._schedules:
                stepped.step()
        return loss.item()

    def _use_rows(self, version):
        for table, rows in zip(self._tables, version, strict=True):
            table.data = rows.clone()

    def _clip(self):
        for table in self._tables:
            table.grad = table.grad.coalesce()
        gradients = [parameter.grad for parameter in self.model.parameters()]
        norm = torch.cat([gradient.to_dense().flatten() for gradient in gradients]).norm().item()
        self.norms.append(norm)
        if self._clip_norm is not None:
            for parameter in self.model.parameters():
                parameter.grad = parameter.grad * min(1.0, self._clip_norm / (norm + 1e-6))


def state_of(trainer):
    """A collective: every rank must call it."""
    return trainer.state_dict() | trainer.optimizer_state()


def assert_same_state(found, expected):
    """Compares two dicts of tensors: the same names, and every value within 1e-5."""
    assert sorted(found) == sorted(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def after(weights, batches, **options):
    """The plain loop's state once it has trained on these global batches."""
    plain = Reference(weights, **options)
    plain.train(batches)
    return plain.state()


def global_batches(steps, samples=12, seed=0):
    """Batches in which some keys stay, and others rest for 1, 2, 3 or 4 steps and come back."""
    generator = torch.Generator().manual_seed(seed)

    def ids(table, step, count):
        keys = torch.arange(ROWS[table])
        awake = keys[(step + keys // 5) % (keys % 5 + 1) == 0]
        return awake[torch.randint(len(awake), (count,), generator=generator)]

    def lists(table, step):
        lengths = torch.randint(5, (samples,), generator=generator)
        lengths[step % samples] = 4  # so that the loss over tokens is defined
        return ids(table, step, int(lengths.sum())), lengths

    return [
        {
            "user": ids("users", step, samples),
            "item": ids("items", step, samples),
            "topics": lists("tags", step),
            "history": lists("items", step),
            "price": torch.randn(samples, generator=generator),
            "label": torch.randint(2, (samples,), generator=generator).float(),
        }
        for step in range(steps)
    ]


def split(batch, sizes):
    """Consecutive shares of any batch, with these numbers of samples. A size may be 0."""

    def parts(column):
        if not isinstance(column, tuple):
            return column.split(sizes)
        lengths = column[1].split(sizes)
        return zip(column[0].split([int(part.sum()) for part in lengths]), lengths, strict=True)

    shares = zip(*map(parts, batch.values()), strict=True)
    return [dict(zip(batch, share, strict=True)) for share in shares]


def shares(batches, ranks, seed=None):
    """Each rank's batches: near-equal shares or, with a seed, uneven ones and some empty."""
    generator = torch.Generator().manual_seed(seed or 0)

    def sizes(batch):
        column = next(iter(batch.values()))
        samples = len(column[1] if isinstance(column, tuple) else column)
        cuts = [samples * rank // ranks for rank in range(1, ranks)]
        if seed is not None:  # drawn beyond both ends, to make empty shares common
            drawn = torch.randint(-2, samples + 3, (ranks - 1,), generator=generator)
            cuts = sorted(drawn.clamp(0, samples).tolist())
        return [stop - first for first, stop in itertools.pairwise([0, *cuts, samples])]

    steps = [split(batch, sizes(batch)) for batch in batches]
    return [[step[rank] for step in steps] for rank in range(ranks)]
