"""From a file to a syntax tree."""
