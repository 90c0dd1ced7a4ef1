"""One plain torch module per detector."""
