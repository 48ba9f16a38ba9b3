"""What a generated `fused.py` is built from: the training pass around generated kernels."""
