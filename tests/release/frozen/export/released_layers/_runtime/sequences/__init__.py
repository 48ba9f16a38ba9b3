"""Generative recommenders: causal blocks over jagged lists, sampled softmax, and ranking."""
