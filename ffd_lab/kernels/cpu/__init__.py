"""The CPU back end. Read `kernel` first: it is a decode step, and `append` packs the keys.

`selection`, `candidates`, `sampling` and `attention` are the step's inner loops. They fit their
unrolling to the processor, whose instructions are in `lanes`. All are written in the notation of
`ir`, and `store` compiles them for one `Spec` at a time.

The vector path follows the processor: AVX-512, AVX2, NEON with `sdot` (which has not been timed),
or with NUMBA_CPU_NAME=generic a portable one. `numba.set_num_threads` limits the threads, and a
forked process has only one.
"""
