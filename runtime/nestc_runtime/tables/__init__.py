"""Sharded embedding tables, and the kernels that work on their rows."""
