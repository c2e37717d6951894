"""GPU kernels in the Triton kernel language, which every family shares, and their twins in plain PyTorch.

A module that holds a kernel imports Triton, so it is imported only on a GPU. It has no postponed annotations, because
Triton reads `tl.constexpr` from them.
"""
