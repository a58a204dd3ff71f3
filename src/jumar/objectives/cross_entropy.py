from jumar.objectives.objective import Model, Objective, Term
from jumar.packing.microbatch import MicroBatch


class CrossEntropy(Objective):
    """Pretraining and SFT, which differ only in the tokens that are trained."""

    def terms(self, model: Model, micro: MicroBatch) -> dict[str, Term]:
        return {"loss": Term(-model(micro).values.sum(), "token", 1.0)}
