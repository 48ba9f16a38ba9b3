"""`ShardedModel`, and what needs only it: its state dict and its metrics."""
