"""A user's batch, from the iterator to micro-batches whose keys are ready to be routed."""
