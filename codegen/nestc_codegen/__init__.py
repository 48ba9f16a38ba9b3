"""A checked program and its proved plan to the files of a Python package."""

from nestc_codegen.package import render

__all__ = ["render"]
