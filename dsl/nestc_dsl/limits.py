"""Limits far above real use, so that an absurd program is refused at once."""

FILE_BYTES = 1_000_000
TOKENS = 100_000  # names, numbers and punctuation, as written
NESTING = 32  # brackets open at once
NAME_LENGTH = 128
RANGE_LENGTH = 10_000
EXPANSION = 200_000  # terms that ranges stand for, over the whole program
LIST_LENGTH = 1_000
INTEGER = 2**63 - 1
FLOAT = 3.4e38  # the largest float32, rounded down
ROWS = 2**40
WIDTH = 2**24  # of any value, and the `max` of a list
LAYERS = 1_000
BATCH = 2**30
LOOKAHEAD = 16
MICRO_BATCHES = 256
STALENESS = 8
ADMIT_AFTER = 1_000_000  # a counter is a float32
COLUMNS = 65_536  # of a data file
