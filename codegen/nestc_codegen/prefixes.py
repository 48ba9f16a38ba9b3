"""Finds the prefixes that a server may cache, and the passes that use them.

A block's prefix is its keys and values of the history. It can be kept between requests if what it
is computed from has nothing of a ranking request, and if new events leave its tokens unchanged.
The block is causal, so the second holds if each of its input tokens is computed from that event
alone, and from inputs that the server compares whole. Both are read off the dependency graph.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from nestc_codegen.passes import Slice, input_of, lower_ids, slice_of, width
from nestc_dsl.operations import OPERATIONS
from nestc_dsl.program import Ids, Index, Node, Program
from nestc_dsl.source import Span
from nestc_runtime.spec import Prefix


@dataclass(frozen=True)
class Obstacle:
    cause: str
    span: Span


@dataclass(frozen=True)
class Analysis:
    """What the prefix of one block with candidates depends on."""

    block: Node
    inputs: tuple[str, ...]
    lists: tuple[str, ...]  # those of them that it reads token by token
    obstacle: Obstacle | None  # why it cannot be cached

    @property
    def name(self) -> str:
        return cast(str, self.block.statement)


@dataclass(frozen=True)
class CachedPasses:
    """The prefixes that can be cached, each with the slice that extends it, and the ranking's."""

    extensions: dict[Prefix, Slice]
    rank: Slice

    @property
    def blocks(self) -> list[Node]:
        return [each.roots[0] for each in self.extensions.values()]


def analyse(program: Program) -> list[Analysis]:
    """One for each block with candidates that an output reads."""
    served = program.needed_by(output.node for output in program.outputs)
    return [_analyse(program, node) for node in served if node.op == "rank"]


def cached_passes(program: Program) -> CachedPasses | None:
    found = [each for each in analyse(program) if each.obstacle is None]
    if not found:
        return None
    extensions = {
        _prefix(each, "extend" if len(found) == 1 else f"extend_{number}"): slice_of(
            program, [each.block]
        )
        for number, each in enumerate(found, 1)
    }
    outputs = (output.node for output in program.outputs)
    return CachedPasses(extensions, slice_of(program, outputs, [each.block for each in found]))


def _prefix(found: Analysis, extend: str) -> Prefix:
    block = found.block
    layers, heads = (cast(int, block.options[name]) for name in ("layers", "heads"))
    tokens, timed = lower_ids(cast(Ids, block.type.tokens)), len(block.args) > 1
    return Prefix(
        found.name, tokens, found.lists, extend, layers, heads, width(block) // heads, timed
    )


def _analyse(program: Program, rank: Node) -> Analysis:
    candidates, block, *now = rank.args
    request = _inputs(program, _token_nodes(program, candidates))
    request += tuple(x.type.ids.input for x in now if isinstance(x.type, Index))
    tokens = _token_nodes(program, *block.args)
    lists = _inputs(program, tokens)
    # `now = last(times)` reads the history, but does not make the history the request's.
    request = tuple(name for name in request if name not in lists or _follows(candidates, name))
    obstacles = (each for node in tokens for each in _obstacles(program, node, lists, request))
    inputs = _inputs(program, program.needed_by([block]))
    return Analysis(block, inputs, lists, next(obstacles, None))


def _follows(node: Node, name: str) -> bool:
    return node.type.tokens is not None and node.type.tokens.input == name


def _token_nodes(program: Program, *roots: Node) -> tuple[Node, ...]:
    """What the roots are computed from for each token, as far as a value for each sample."""
    per_sample = {node for node in program.nodes if node.type.tokens is None}
    return tuple(node for node in program.needed_by(roots, per_sample) if node not in per_sample)


def _inputs(program: Program, nodes: tuple[Node, ...]) -> tuple[str, ...]:
    read = set(map(input_of, nodes))
    return tuple(declared.name for declared in program.inputs if declared.name in read)


def _obstacles(
    program: Program, node: Node, lists: tuple[str, ...], request: tuple[str, ...]
) -> Iterator[Obstacle]:
    """Why a node that has a value for each of the history's tokens keeps them from the cache."""
    repeated = [each for each in node.args if each.type.tokens is None]
    whole = _inputs(program, program.needed_by(repeated))
    for name in request:
        if name in whole or name == input_of(node):
            cause = f"`{name}` belongs to the ranking request, and reaches the history's tokens"
            yield Obstacle(cause, node.span)
    for name in lists:
        if name in whole:
            cause = f"a summary of `{name}` is repeated over its tokens, so a new event changes all"
            yield Obstacle(cause, node.span)
    if isinstance(node.type, Index) and node.type.ids.drop_first:
        yield Obstacle("`drop_first` makes each token depend on the event after it", node.span)
    elif OPERATIONS[node.op].mixes_tokens and node.options.get("over", "tokens") == "tokens":
        shown = node.args[1].op if node.op == "rank" else node.op
        yield Obstacle(f"`{shown}` may make each token depend on the others", node.span)
