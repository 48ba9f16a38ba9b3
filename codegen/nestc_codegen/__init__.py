"""A checked program and its proved plan to the files of a Python package."""
