"""The fusion pass: which parts of the training pass become which kernels."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nestc_codegen.fusion.chains import Chain, chain_ending_at
from nestc_codegen.fusion.flow import Flow
from nestc_codegen.fusion.interactions import Interaction, interaction_at
from nestc_codegen.kernels.formulas import Formula, Pairs
from nestc_codegen.passes import Slice, slices
from nestc_dsl.program import Node, Program

Region = Chain | Interaction


@dataclass(frozen=True)
class Fused:
    part: Slice  # training's, with only the nodes whose values still exist
    regions: Mapping[Node, Region]  # by result
    kernels: Mapping[Formula | Pairs, str]  # each distinct one, with its name


def fuse(program: Program) -> Fused:
    """Works from the losses backwards, so that each region is as large as it can be."""
    train = slices(program)[0]
    flow, needed = Flow(program, train), set(train.roots)
    regions: dict[Node, Region] = {}
    for node in reversed(train.nodes):
        if node not in needed:
            continue
        chain = chain_ending_at(node, flow, merge=program.schedule.merge_repeats)
        if region := chain or interaction_at(node, flow):
            regions = {node: region, **regions}
        needed.update(region.inputs if region else flow.arguments(node))
    nodes = tuple(node for node in train.nodes if node in needed)
    return Fused(Slice(train.roots, nodes, train.supplied, train.needs), regions, _named(regions))


def _named(regions: Mapping[Node, Region]) -> dict[Formula | Pairs, str]:
    names, stems = {}, Counter[str]()
    for kernel in dict.fromkeys(k for region in regions.values() for k in _kernels(region)):
        stems[kernel.stem] += 1
        version = stems[kernel.stem]
        names[kernel] = f"fused_{kernel.stem}" + (f"_v{version}" if version > 1 else "")
    return names


def _kernels(region: Region) -> Iterator[Formula | Pairs]:
    if isinstance(region, Interaction):
        yield region.pairs
    else:
        yield from (link.formula for link in region.links if link.formula)
