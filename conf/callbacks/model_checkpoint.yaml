model_checkpoint:
  _target_: pytorch_lightning.callbacks.ModelCheckpoint
  dirpath: null  # checkpoints/ in the fit's folder
  filename: epoch_{epoch:03d}
  auto_insert_metric_name: false
  monitor: null
  mode: min
  save_top_k: 1
  save_last: link
