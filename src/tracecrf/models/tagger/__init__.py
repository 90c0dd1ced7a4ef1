"""The default detector: embedded calls, an encoder, a CRF, and poolings."""
