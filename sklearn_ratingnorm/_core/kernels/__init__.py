"""Compiled building blocks. Import them lazily, since importing numba is slow.

Kernels are serial and release the GIL, because numba's own threads are not safe across
forks.
"""
