"""Sharded checkpoints, and the folder in which a run keeps them.

`files`, `lineage`, `manifest`, `reading`, `series` and `upkeep` may be imported without torch.
"""
