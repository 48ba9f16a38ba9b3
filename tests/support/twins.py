"""The table kernels in plain PyTorch. `Twin(group)` keeps the contract of `GroupKernels`."""

import math

import torch


def sgd(weights, state, gradient, lr, step):
    weights -= lr * gradient


def adagrad(weights, state, gradient, lr, step, eps, initial_accumulator_value):
    state += gradient**2
    weights -= lr * gradient / (state.sqrt() + eps)


def adam(weights, state, gradient, lr, step, betas, eps):
    exp_avg, exp_avg_sq = state.tensor_split(2, dim=1)
    exp_avg.lerp_(gradient, 1 - betas[0])
    exp_avg_sq.lerp_(gradient**2, 1 - betas[1])
    size = lr * math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)
    weights -= size * exp_avg / (exp_avg_sq.sqrt() + eps)


def rowwise_adagrad(weights, state, gradient, lr, step, eps):
    state += gradient.square().mean(dim=1, keepdim=True)
    weights -= lr * gradient / (state.sqrt() + eps)


def ftrl(weights, state, gradient, lr, step, l1, beta, l2=0.0):
    z, n = state.tensor_split(2, dim=1)
    z += gradient - ((n + gradient**2).sqrt() - n.sqrt()) / lr * weights
    n += gradient**2
    weights.copy_(-torch.nn.functional.softshrink(z, l1) / ((beta + n.sqrt()) / lr + l2))


def stochastically_rounded(values, dtype, keys):
    """Away from zero where the part that is lost and a draw from 0 to 1 add up to a whole step."""
    kept, least = {torch.bfloat16: (7, -126), torch.float16: (10, -14)}[dtype]
    step = 2.0 ** ((values.frexp().exponent - 1).clamp(min=least) - kept).double()
    words = ((keys[:, None] >> 32) + keys[:, None] * torch.arange(values.shape[1])) % 2**32
    draws = (words >> 9 + kept) / 2 ** (23 - kept)
    rounded = (values.sign() * step * (values.abs() / step + draws).floor()).float()
    return values.where(values.abs() > torch.finfo(dtype).max, rounded)


OPTIMIZERS = {twin.__name__: twin for twin in (sgd, adagrad, adam, rowwise_adagrad, ftrl)}


class Twin:
    def __init__(self, group):
        self.dim = group.dim
        self.optimizer = group.optimizer

    def copy(self, source, index, target, target_index):
        target.weights[target_index] = source.weights[index]
        target.state[target_index] = source.state[index]

    def gather(self, weights, index, flat, offsets):
        flat[self._elements(offsets)] = weights[index].float()

    def gather_sums(self, weights, lists, flat, offsets):
        items, owners = _listed(lists)
        flat[self._elements(offsets)] = self._sums(weights[items].float(), owners, len(offsets))

    def pool(self, flat, bags, out):
        out.copy_(self._sums_at(flat, *_listed(bags), len(out)))

    def reduce(self, gradients, uses, flat, offsets):
        used = uses.starts.diff() > 0
        items, owners = _listed(uses, used)
        offsets = offsets[used]
        flat[self._elements(offsets)] += self._sums(gradients[items], owners, len(offsets))

    def squared_norms(self, flat, arrivals, out):
        out.copy_(self._sums_at(flat, *_listed(arrivals), len(out)).square().sum(dim=1))

    def update(self, rows, index, flat, arrivals, scale, lr, step, keys=None):
        wanted = index >= 0
        index = index[wanted]
        gradient = scale[0] * self._sums_at(flat, *_listed(arrivals, wanted), len(index))
        options = {**self.optimizer.options, "lr": lr}
        weights, state = rows.weights[index].float(), rows.state[index]
        if self.optimizer.name != "ftrl":
            gradient += options.pop("l2", 0) * weights
        OPTIMIZERS[self.optimizer.name](weights, state, gradient, step=step, **options)
        if keys is not None:
            weights = stochastically_rounded(weights, rows.weights.dtype, keys[wanted])
        rows.weights[index], rows.state[index] = weights.to(rows.weights.dtype), state

    def _elements(self, offsets):
        return offsets[:, None] + torch.arange(self.dim, device=offsets.device)

    def _sums_at(self, flat, offsets, owners, count):
        return self._sums(flat[self._elements(offsets)], owners, count)

    def _sums(self, rows, owners, count):
        """On a CPU, `index_add_` adds in list order."""
        return rows.new_zeros(count, self.dim).index_add_(0, owners, rows)


def _listed(lists, wanted=None):
    """The items of the wanted lists, and for each the number of its list among those."""
    items, starts = lists
    items, lengths = items[starts[0] : starts[-1]], starts.diff()
    if wanted is not None:
        items, lengths = items[wanted.repeat_interleave(lengths)], lengths[wanted]
    return items, torch.repeat_interleave(lengths)
