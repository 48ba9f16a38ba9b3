"""Tensors, jagged lists, hashing and host kernels: what every other layer is built from."""
