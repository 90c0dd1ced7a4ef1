"""A linear-chain CRF layer with fast two-tag kernels."""
