# Lightning's Trainer, for model=crf. Add any other of its arguments, as in +trainer.gradient_clip_val=1.
accelerator: auto  # auto, cpu or gpu; this one is read for every model
devices: 1
precision: 32-true
max_epochs: 8
