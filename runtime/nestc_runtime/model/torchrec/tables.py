"""Finds a model's embedding tables and the features that read them.

The compiler writes a program from these, so this module imports no torch.
"""

import inspect
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nestc_runtime.core.internals import has_backward_hooks, has_forward_hooks, has_gradient_hooks
from nestc_runtime.errors import ModuleError

LONGEST_LIST = 2**24  # the most that a program's `max` can be
_COLLECTIONS = {"embedding_bags": "embedding_bag_configs", "embeddings": "embedding_configs"}
_SHARDED = (
    *("DistributedModelParallel", "ShardedModule"),
    *("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"),
)
_DTYPES = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}
_PLAIN = {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}
_LONGEST_NAME = 100
CHANGED_IDS = (
    "a model may not change its ids before a lookup, since rows are fetched before it runs\n"
    "help: hash, clamp, cut or join the ids in the data loader, and give the collection a "
    "KeyedJaggedTensor of the batch"
)


@dataclass(frozen=True)
class EmbeddingTable:
    name: str  # in the program
    keys: tuple[str, ...]  # in the model's state dict; a shared module has several
    weight: Any = field(repr=False)
    config: Any = field(repr=False)

    @property
    def dtype(self) -> str:
        return _DTYPES[str(self.weight.dtype)]

    @property
    def init_range(self) -> tuple[float, float]:
        return float(self.config.get_weight_init_min()), float(self.config.get_weight_init_max())


@dataclass(frozen=True)
class EmbeddingLayer:
    """An `nn.EmbeddingBag` or `nn.Embedding` inside a collection."""

    path: str
    table: str  # in the program
    features: tuple[str, ...]
    pooling: str | None  # "sum" or "mean", or None in an `EmbeddingCollection`
    is_weighted: bool

    @property
    def is_summed(self) -> bool:
        """Whether the dense graph gets each list's sum, and not a row for each id."""
        return self.pooling is not None and not self.is_weighted


@dataclass(frozen=True)
class Embeddings:
    tables: Sequence[EmbeddingTable]
    layers: Sequence[EmbeddingLayer]
    inputs: Mapping[str, str]  # the program's name for each feature


def embeddings_of(model: Any) -> Embeddings:
    """Raises `ModuleError` for a model that cannot be trained as it is."""
    _check_model(model)
    refuse_gradient_hooks(model)
    keys: dict[int, list[str]] = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        keys.setdefault(id(parameter), []).append(key)
    # A table's weight is saved as `NAME.weight`, beside the model's dense weights.
    taken = {"loss", "model", "true", "false", *dict(model.named_children())}
    tables: dict[int, EmbeddingTable] = {}
    layers, inputs, modules = [], {}, set()
    for path, module, config, is_weighted in _layers(model):
        _check_layer(path, module)
        if (weight := id(module.weight)) not in tables:
            name = _identifier(config.name, taken)
            tables[weight] = EmbeddingTable(name, tuple(keys[weight]), module.weight, config)
        features, pooling = tuple(config.feature_names), getattr(module, "mode", None)
        layers.append(EmbeddingLayer(path, tables[weight].name, features, pooling, is_weighted))
        modules.add(module)
    if not layers:
        raise ModuleError(
            f"`{type(model).__name__}` has no EmbeddingBagCollection or EmbeddingCollection\n"
            "help: put its tables in one of TorchRec's collections"
        )
    for feature in dict.fromkeys(feature for layer in layers for feature in layer.features):
        inputs[feature] = _identifier(feature, taken)
    for table in tables.values():
        for key in table.keys:
            if model.get_submodule(key.rpartition(".")[0]) not in modules:
                raise ModuleError(whole_table_error(f"`{key}` is tied to", table.name))
    return Embeddings(list(tables.values()), layers, inputs)


def whole_table_error(use: str, table: str) -> str:
    return (
        f"{use} the whole of table `{table}`, which no rank holds\n"
        "help: put the ids that it needs, such as sampled negatives, in a feature of the batch, "
        "and look them up"
    )


def refuse_gradient_hooks(model: Any) -> None:
    for name, parameter in model.named_parameters():
        if has_gradient_hooks(parameter):
            raise ModuleError(
                f"`{name}` has a hook on its gradient, which nestc would not run\n"
                "help: remove it. Freeze a weight with `requires_grad_(False)`, clip with "
                "`clip_norm` in `settings`, and change dense gradients in a step hook "
                "of your `dense_optimizer`"
            )


def _layers(model: Any) -> Iterator[tuple[str, Any, Any, bool]]:
    """Each table's path, module and config, and whether its collection takes per-id weights."""
    for path, collection in model.named_modules():
        for attribute, configs in _COLLECTIONS.items():
            if hasattr(collection, attribute) and hasattr(collection, configs):
                if has_backward_hooks(collection):
                    raise ModuleError(
                        f"`{path}` has a backward hook, which nestc would not run\nhelp: remove "
                        "it, and call `register_hook` on the collection's output in `forward`"
                    )
                is_weighted = getattr(collection, "is_weighted", bool)()
                for config in getattr(collection, configs)():
                    module = getattr(collection, attribute)[config.name]
                    own = f"{path}.{attribute}.{config.name}".removeprefix(".")
                    yield own, module, config, is_weighted


def _check_model(model: Any) -> None:
    if not _is_a(model, "Module"):
        raise ModuleError(f"from_torchrec takes a torch.nn.Module, not {type(model).__name__}")
    for path, part in model.named_modules():
        what = f"{f'`{path}`' if path else 'it'} is a {type(part).__name__}"
        if _is_a(part, *_SHARDED):
            raise ModuleError(
                f"the model is already sharded: {what}\nhelp: pass the unsharded module that you "
                "gave to DistributedModelParallel, newly built; nestc shards it"
            )
        if _is_a(part, "ManagedCollisionModule"):
            raise ModuleError(f"{what}, but {CHANGED_IDS}; or use a program's `rows = dynamic`")
        if any(_is_a(x, "UninitializedParameter") for x in part.parameters(recurse=False)):
            raise ModuleError(
                f"{what} with no weights yet\n"
                "help: give the layer its input width, or run one batch through the model first"
            )
    try:
        inspect.signature(model.forward).bind("batch")
    except TypeError as error:
        raise ModuleError(
            f"`{type(model).__name__}.forward` must take one batch and return its loss ({error})\n"
            "help: wrap the model in a module that does, as TorchRec's `DLRMTrain` wraps `DLRM`"
        ) from None


def _check_layer(path: str, module: Any) -> None:
    if type(module).__name__ not in ("Embedding", "EmbeddingBag"):
        raise ModuleError(
            f"`{path}` is a {type(module).__name__}, not an nn.EmbeddingBag or nn.Embedding\n"
            "help: use a plain EmbeddingBagCollection or EmbeddingCollection, neither fused nor "
            "quantized"
        )
    if has_forward_hooks(module) or has_backward_hooks(module) or "forward" in vars(module):
        raise ModuleError(
            f"`{path}` has a hook or a `forward` of its own, but nestc looks its rows up without "
            "calling it\nhelp: do that to the collection's output, in the model's `forward` or in "
            "a forward hook on the collection"
        )
    for option, plain in _PLAIN.items():
        if getattr(module, option) != plain:
            raise ModuleError(f"`{path}` has a `{option}`, which sharded tables lack; remove it")
    if getattr(module, "mode", "sum") not in ("sum", "mean"):
        raise ModuleError(f"`{path}` pools by {module.mode}; use PoolingType.SUM or MEAN")
    if str(module.weight.dtype) not in _DTYPES:
        raise ModuleError(f"`{path}` is {module.weight.dtype}; use float32, float16 or bfloat16")


def _is_a(value: object, *classes: str) -> bool:
    return any(each.__name__ in classes for each in type(value).__mro__)


def _identifier(text: str, taken: set[str]) -> str:
    """A name that a program can have, as near to the text as it can be. It is then taken."""
    name = stem = re.sub(r"\W|^(?=\d)|^$", "_", text[:_LONGEST_NAME], flags=re.ASCII)
    numbers = itertools.count(2)
    while name in taken:
        name = f"{stem}_{next(numbers)}"
    taken.add(name)
    return name
