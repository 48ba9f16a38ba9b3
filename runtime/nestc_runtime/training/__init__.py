"""The `Trainer`, and the pipeline that runs a plan on a `ShardedModel`."""
