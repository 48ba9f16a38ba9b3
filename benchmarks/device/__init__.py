"""Tests and times one accelerator: `python -m benchmarks.device`, from the root of a clone.

nestc need not be installed, only its dependencies. On `--device virtual` everything runs at toy
size, and the times mean nothing.
"""
