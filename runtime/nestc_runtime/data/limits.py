"""Limits far above real use, so that an absurd file is refused quickly and in little memory."""

LINE_BYTES = 1 << 24  # of a line of text, as UTF-8
BLANK_BYTES = 1 << 25  # of blank lines in a row; a spreadsheet may save a million of bare commas
RUN_ON_CHARACTERS = 1 << 22  # that a quoted cell takes from later lines,
RUN_ON_LINES = 1 << 16  # and how many such lines
COLUMNS = 1 << 16
NESTING = 100  # of a JSON row's objects and arrays, and of a Parquet schema
CELL_VALUES = 1 << 22  # of a Parquet list
CELL_BYTES = 1 << 24  # of a Parquet text
