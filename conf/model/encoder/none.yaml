# The window's embeddings go straight to the linear layer.
name: none
_target_: tracecrf.models.tagger.encoders.Concatenation
