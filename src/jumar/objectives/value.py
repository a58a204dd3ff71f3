import torch

from jumar.objectives.objective import Model, Objective, Term
from jumar.packing.microbatch import MicroBatch


class ValueRegression(Objective):
    """The critic's loss: half the squared error against the return, averaged within each sample."""

    def __init__(self, clip: float | None) -> None:
        self.clip = clip

    def terms(self, model: Model, micro: MicroBatch) -> dict[str, Term]:
        values, returns = model(micro).values, micro.column("return")
        error = (values - returns).square()
        if self.clip:
            old = micro.column("old_value")
            error = torch.maximum(error, (values.clamp(old - self.clip, old + self.clip) - returns).square())
        return {
            "loss": Term(micro.mean_by_sample(error).sum() / 2, "sample", 1.0),
            "value": Term(values.sum(), "token"),
        }
