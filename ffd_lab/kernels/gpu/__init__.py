"""The Triton back end. Read `teaching` first, and then `kernel`, which `store` launches.

The kernels have been run in Triton's interpreter and compiled for real cards, but never run on one.

They use no tensor cores on sm_75 (the T4), so expect little speed there.
"""
