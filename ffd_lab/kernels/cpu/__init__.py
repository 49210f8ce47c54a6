"""The CPU kernel: `kernel` is the algorithm, `vector` its inner loops, `ir` their notation."""
