"""Adds a context module, trains it in a Lightning loop of its own, and compares it with the default."""

import pytorch_lightning
import torch

import tracecrf


class Attention(torch.nn.Module):
    """Turns `[spans, steps, width]` into `[spans, width]`: a mean of the steps, with learned weights."""

    def __init__(self, width: int, steps: int) -> None:
        super().__init__()
        self.gate = torch.nn.Linear(width, 1)

    def forward(self, steps: torch.Tensor) -> torch.Tensor:
        return (self.gate(steps).softmax(dim=1) * steps).sum(dim=1)


data = tracecrf.TraceDataModule(data="sample", split={"padding": 500})
for name, context in (("counts", "counts"), ("attention", Attention)):
    module = tracecrf.TaggerModule.for_data(data, context=context)
    trainer = pytorch_lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(module, data)
    metrics = module.to_detector().evaluate(data.test_traces, data.test_labels)
    print(f"{name}: F1 {metrics['f1']:.3f}, average precision {metrics['average_precision']:.3f}")
