"""The CPU kernel. Read `kernel` first: it is the algorithm, with `threshold` and `append`.

`scan`, `channels`, `marks`, `skipped` and `rows` are its inner loops, and `lanes` has all that
depends on the processor. They are in the notation of `ir`, and compiled for one `Plan` at a time.
"""
