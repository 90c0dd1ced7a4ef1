# Causal convolutions whose dilation doubles.
name: tcn
_target_: tracecrf.models.tagger.contexts.TCN
span: 256  # calls
hidden_size: 32
