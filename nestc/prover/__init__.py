"""Proves that a plan trains exactly as a plain loop does, knowing nothing of how it was made."""

from nestc.prover.counterexample import Counterexample, Event, Obligation, Refuted
from nestc.prover.proof import Proof, prove

__all__ = ["Counterexample", "Event", "Obligation", "Proof", "Refuted", "prove"]
