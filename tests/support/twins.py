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


OPTIMIZERS = {twin.__name__: twin for twin in (sgd, adagrad, adam, rowwise_adagrad)}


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
        flat[self._elements(offsets)] = self._sums(weights[lists.items].float(), lists.starts)

    def pool(self, flat, bags, out):
        out.copy_(self._sums_at(flat, bags))

    def reduce(self, gradients, uses, flat, offsets):
        flat[self._elements(offsets)] += self._sums(gradients[uses.items], uses.starts)

    def squared_norms(self, flat, arrivals, out):
        out.copy_(self._sums_at(flat, arrivals).square().sum(dim=1))

    def update(self, rows, index, flat, arrivals, scale, lr, step):
        gradient = scale[0] * self._sums_at(flat, arrivals)
        options = {**self.optimizer.options, "lr": lr}
        weights, state = rows.weights[index].float(), rows.state[index]
        OPTIMIZERS[self.optimizer.name](weights, state, gradient, step=step, **options)
        rows.weights[index], rows.state[index] = weights.to(rows.weights.dtype), state

    def _elements(self, offsets):
        return offsets[:, None] + torch.arange(self.dim, device=offsets.device)

    def _sums_at(self, flat, lists):
        return self._sums(flat[self._elements(lists.items)], lists.starts)

    def _sums(self, rows, starts):
        """On a CPU, `index_add_` adds in list order."""
        sums = rows.new_zeros(len(starts) - 1, self.dim)
        return sums.index_add_(0, torch.repeat_interleave(starts.diff()), rows)
