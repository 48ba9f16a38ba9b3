"""Runs exported graphs as their users do. As a script, it does so where nestc cannot be imported.

python graph_runner.py FOLDER...: each holds `batches.pt` and graphs, and gets `GRAPH.outputs`.
"""

import sys
from pathlib import Path

import torch


def load_graph(path):
    """A function from a dict of tensors to a dict of tensors."""
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]

    def run(batch):
        found = session.run(names, {name: x.numpy() for name, x in batch.items()})
        return dict(zip(names, map(torch.from_numpy, found), strict=True))

    return run


if __name__ == "__main__":
    sys.modules.update(
        dict.fromkeys(["nestc", "nestc_codegen", "nestc_dsl", "nestc_runtime", "tests"])
    )
    for folder in map(Path, sys.argv[1:]):
        batches = torch.load(folder / "batches.pt")
        for path in [*folder.glob("*.pt2"), *folder.glob("*.onnx")]:
            torch.save(list(map(load_graph(path), batches)), f"{path}.outputs")
