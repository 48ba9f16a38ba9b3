"""Separability: why a batch may be split over micro-batches and ranks."""

from dataclasses import replace

from nestc.prover.counterexample import Obligation
from nestc.prover.proof import Proof
from nestc_dsl.program import Program


def with_separability(proof: Proof, program: Program | None) -> Proof:
    """Adds what is known of the dense graph.

    The language refuses an operation that mixes samples and has no `group`, so a `Program` is
    separable but for the user's own modules, which can only be tested.
    """
    if program is None:
        unknown = "no dense operation mixes samples; `nestc compile --plan` checks the program's"
        return replace(proof, assumptions=(*proof.assumptions, unknown))
    statement = "no operation of the language mixes samples"
    if program.sample_group > 1:
        statement += f" beyond runs of {program.sample_group}, which are never split"
    modules = (
        f"`{path}` treats each sample alone and holds no randomness (tested on the first batch)"
        for path in program.modules
    )
    return replace(
        proof,
        obligations={**proof.obligations, Obligation.SEPARABILITY: statement},
        assumptions=(*proof.assumptions, *modules),
    )
