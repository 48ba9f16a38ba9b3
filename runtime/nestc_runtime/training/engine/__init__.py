"""Runs a plan, knowing nothing of what its operations compute."""
