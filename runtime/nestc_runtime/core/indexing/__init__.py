"""Integer work on ids, written once and run by any of three back ends.

An index kernel is a function of a place `i`, of int64 tensors and of small whole numbers. It may
use arithmetic, `torch.where`, other such functions, and subscripts to read and write. No two places
may write one element. Called with `i = arange(count)`, it is its own PyTorch twin; `host` compiles
it to a loop, and `triton` to a GPU kernel. Sorting and searching are methods of the back end.
"""
