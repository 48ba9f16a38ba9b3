"""Writes `dense.py`: the dense graph as a torch module."""
