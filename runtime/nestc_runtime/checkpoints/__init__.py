"""Sharded checkpoints. `manifest`, `files` and `series` may be imported without loading torch."""
