"""The model that `nestc export` writes. It may import only torch, numpy and safetensors."""
