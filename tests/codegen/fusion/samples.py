"""The fused kernels that are tested, with arguments and a plain PyTorch twin for each."""

from pathlib import Path

import torch

import nestc_dsl
from nestc_codegen.fusion.regions import fuse
from nestc_codegen.kernels.formulas import Pairs

PROGRAM = Path(__file__).with_name("fusions.nest")
FUSED = {**fuse(nestc_dsl.load(PROGRAM)).kernels, Pairs(64, (1, 26)): "fused_pairs_of_dlrm"}
TORCH = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "neg": torch.neg,
    "relu": torch.relu,
}


def case_of(kernel, lengths):
    torch.manual_seed(0)
    kind = PairsCase if isinstance(kernel, Pairs) else FormulaCase
    return kind(kernel, torch.tensor(lengths))


class FormulaCase:
    """`given` are the arguments before `out`; `expected` is `out`, and `gradients` autograd's."""

    def __init__(self, formula, lengths):
        self.count, self._width = len(lengths), formula.width
        self._owners = torch.repeat_interleave(lengths)
        self.given = [torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])]
        leaves, values = [], {}
        for operand in formula.operands:
            leaf = self._operand(operand).requires_grad_()
            values[operand.name] = leaf if operand.per_row else leaf[self._owners]
            leaves += [leaf] * operand.learns
        for term in formula.terms:
            arguments = (values[x] if x in values else torch.tensor(float(x)) for x in term.args)
            values[term.name] = TORCH[term.op](*arguments)
        result = values[formula.result]
        if formula.pooled:
            result = torch.zeros(self.count, formula.width).index_add(0, self._owners, result)
        self.expected, self.out_gradient = result.detach(), torch.randn(result.shape)
        self.gradients = torch.autograd.grad(result, leaves, self.out_gradient)
        self.adds = [formula.pooled, *(not x.per_row for x in formula.operands if x.learns)]

    def backward_given(self, out):
        return [*self.given, out, self.out_gradient]

    def _operand(self, operand):
        """Divisors are kept from zero by all being at least 0, and a ReLU is fed by the bias."""
        rows, width = len(self._owners), 1 if operand.narrow else self._width
        if operand.role == "gathered":
            table, index = torch.rand(5, width), torch.randint(5, (rows,))
            self.given += [table.flatten(), index * width]
            return table[index]
        if operand.role == "bias":
            self.given.append(-torch.rand(width))
            return self.given[-1].repeat(self.count, 1)
        self.given.append(torch.rand(rows if operand.per_row else self.count, width))
        return self.given[-1].clone()


class PairsCase:
    def __init__(self, pairs, lengths):
        self.count = len(lengths)
        self.given = [torch.randn(n, self.count, pairs.width) for n in pairs.counts]
        leaves = [block.clone().requires_grad_() for block in self.given]
        vectors = torch.cat(leaves)
        firsts, seconds = torch.triu_indices(len(vectors), len(vectors), 1)
        result = (vectors[firsts] * vectors[seconds]).sum(2).T
        self.expected, self.out_gradient = result.detach().contiguous(), torch.randn(result.shape)
        self.gradients = torch.autograd.grad(result, leaves, self.out_gradient)
        self.adds = [False] * (1 + len(leaves))

    def backward_given(self, out):
        return [*self.given, self.out_gradient]
