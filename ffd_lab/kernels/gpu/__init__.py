"""The Triton kernel: `kernel` is the algorithm, `append` packs keys, `store` launches both."""
