"""Groups the operations of the training pass into generated kernels, and writes `fused.py`."""
