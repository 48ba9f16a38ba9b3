"""Predicts a step from the plan that the runtime would run, without running it."""
