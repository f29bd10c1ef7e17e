"""Capture: ordinary torch code is recorded once, and then run without torch's cost for each operation.

`recorder` writes what a function does onto a `tape`. `native` runs a tape on the C++ executor, and `graphs`
as CUDA graphs. `captured` decides when to record, when to trust a recording, and when to stay in torch.
"""
