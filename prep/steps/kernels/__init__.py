"""The compiled halves of the text filters. They measure; the steps hold the thresholds.

Importing a kernel imports numba, so a step does that only once it has text to judge.
Kernels check no bounds and allocate nothing: each module's last function sizes their buffers.
"""
