"""What a step of `multihot` asks of the host, as one rank among eight. It needs no GPU.

The accelerator's code runs twice, on real threads, with the Triton kernels' own launch code.
`counting` computes every value on the CPU, and notes what the device tells the host. `timing` then
runs on torch's `meta` device, which computes nothing, and is told the same.
"""
