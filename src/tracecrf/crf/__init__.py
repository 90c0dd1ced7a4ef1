"""A linear-chain CRF layer with kernels of its own."""
