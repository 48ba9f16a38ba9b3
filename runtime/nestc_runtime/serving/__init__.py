"""`nestc serve`: answers the Open Inference Protocol, with a cache of each user's prefix."""
