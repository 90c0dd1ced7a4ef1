defaults:
  - early_stopping
  - model_checkpoint
