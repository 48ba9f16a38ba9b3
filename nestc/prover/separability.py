"""Separability: why a batch may be split over micro-batches and ranks."""

from dataclasses import replace

from nestc.prover.counterexample import Obligation
from nestc.prover.proof import Proof
from nestc_dsl.program import Node, Program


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
    if program.given_up:
        statement += "; a module with `exact = false` may"
    modules = dict.fromkeys(
        _assumed_of(x) for x in program.nodes if "path" in x.options and x.is_exact
    )
    return replace(
        proof,
        obligations={**proof.obligations, Obligation.SEPARABILITY: statement},
        assumptions=(*proof.assumptions, *modules),
        given_up=program.given_up,
    )


def _assumed_of(module: Node) -> str:
    unit = "sample"
    if group := module.module_group:
        unit = f"run of {group} samples (each sample, if its constructor takes `group`)"
    tested = "holds no randomness (tested on the first batch)"
    return f"`{module.options['path']}` treats each {unit} alone and {tested}"
