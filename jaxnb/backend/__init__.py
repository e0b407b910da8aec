"""Model-independent utilities: arrays, compilation, XLA kernels, threads and random bits."""
