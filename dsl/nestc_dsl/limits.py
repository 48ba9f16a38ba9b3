"""Limits far above real use, so that an absurd program is refused at once."""

FILE_BYTES = 1_000_000
NESTING = 50  # brackets open at once
NAME_LENGTH = 128
RANGE_LENGTH = 10_000
EXPANSION = 200_000  # statements, terms and operands, once ranges are expanded
INTEGER = 2**63 - 1
ROWS = 2**40
WIDTH = 2**24  # of any value, and the `max` of a list
LAYERS = 1_000
BATCH = 2**30
LOOKAHEAD = 16
MICRO_BATCHES = 256
STALENESS = 8
