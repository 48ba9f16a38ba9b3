"""Runs a program's generated `Dense` on plain tensors, standing in for the rest of the runtime."""

import torch

import nestc_dsl
from nestc_codegen import render
from nestc_runtime.dense.graph import MicroBatch, Statistical


def files_of(text):
    return render(nestc_dsl.parse(text), "", "")


def defined(files, file, name):
    scope = {}
    exec(compile(files[file], file, "exec"), scope)
    return scope[name]


class Model:
    """Data is a list of samples for each input, and a sample of `ids` is itself a list."""

    def __init__(self, text, seed=0):
        self.files = files_of(text)
        self.spec = defined(self.files, "spec.py", "SPEC")
        self.dense = defined(self.files, "dense.py", "Dense")(seed)
        generator = torch.Generator().manual_seed(0)
        self.tables = {
            table.name: torch.randn(table.rows, group.dim, generator=generator).requires_grad_()
            for group in self.spec.groups
            for table in group.tables
        }

    def losses(self, data, places=None):
        return self.dense.losses(self._batch(self.spec.train, data, places))

    def metrics(self, data):
        return self.dense.metrics(self._batch(self.spec.evaluate, data))

    def outputs(self, data):
        return self.dense.outputs(self._batch(self.spec.predict, data))

    def leaves(self):
        return [*self.tables.values(), *self.dense.parameters()]

    def _batch(self, needs, data, places=None):
        places = list(places or range(len(next(iter(data.values())))))
        data = {name: [data[name][place] for place in places] for name in needs.inputs}
        floats, lengths = {}, {}
        for declared in self.spec.inputs_of(needs):
            column = data[declared.name]
            if declared.kind == "ids":
                lengths[declared.name] = torch.tensor(list(map(len, column)))
            elif declared.kind != "id":
                floats[declared.name] = torch.tensor(column).float().view(len(places), -1)
        statistics = {
            layer: torch.zeros(layer.statistics_size)
            for layer in self.dense.modules()
            if isinstance(layer, Statistical)
        }
        lookups = [self._rows(lookup, data) for lookup in needs.lookups]
        targets = [_classes(target.ids, data) for target in needs.targets]
        return MicroBatch(floats, lengths, lookups, targets, torch.tensor(places), 0, statistics)

    def _rows(self, lookup, data):
        rows = [self.tables[lookup.table][ids] for ids in _select(lookup.ids, data)]
        return torch.stack([each.sum(0) for each in rows]) if lookup.pooled else torch.cat(rows)


def _select(ids, data):
    for sample in data[ids.input]:
        kept = sample if isinstance(sample, list) else [sample]
        kept = kept[ids.drop_first : max(len(kept) - ids.drop_last, 0)]
        yield torch.tensor(kept[-1:] if ids.last else kept, dtype=torch.int64)


def _classes(ids, data):
    filler = torch.tensor([0] if ids.last else [], dtype=torch.int64)
    return torch.cat([each if len(each) else filler for each in _select(ids, data)])
