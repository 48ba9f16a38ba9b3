"""What `nestc export` writes: a package around `model`, or a graph of tensors from `graph`.

`model` is copied into that package, so it may import only torch, numpy and safetensors.
"""
