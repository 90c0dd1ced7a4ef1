"""The tagger's options that only training reads. `conf/model/crf.yaml` explains them."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

from tracecrf.errors import TracecrfError
from tracecrf.schemas import Amount, Count, Options, Positive, Switch, checked


class Validation(Options):
    folds: Count
    most_fits: Count
    refit: Switch
    padding: Count
    padded_alarms: Amount
    normal_margin: Amount
    price: Amount


class NormalOnly(Options):
    splices: Positive
    shortest: Count
    longest: Count
    irregular: Amount
    headroom: Amount
    margin: Amount


class Settings(Options):
    lr: Positive
    weight_decay: Amount
    activity_penalty: Amount
    warmup: Amount
    batch_size: Count
    min_batches: Count
    max_frames: Count
    max_examples: Count
    balance: Amount
    loss_knee: Positive
    new_call: Amount
    read_objects: Switch
    cuda_graphs: Switch
    tags: Literal["binary", "kinds"] = Field(description="binary or kinds")
    labels: Literal["traces", "calls"] = Field(description="traces or calls")
    init_from: str | None = Field(description="a path")
    validation: Validation
    normal_only: NormalOnly

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Settings":
        checked(Validation, options["validation"], "model.validation.")
        normal_only = checked(NormalOnly, options["normal_only"], "model.normal_only.")
        if normal_only.shortest > normal_only.longest:
            raise TracecrfError("model.normal_only.shortest must not be above model.normal_only.longest")
        return checked(cls, options, "model.")
