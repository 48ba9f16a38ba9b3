"""Metrics over all ranks' samples."""
