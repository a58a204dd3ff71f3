from collections import Counter
from dataclasses import dataclass, field

from jumar.types import Metrics


@dataclass
class Tally:
    """Sums and counts, kept apart until the end so that the ratios don't depend on how the work was divided."""

    sums: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    weights: dict[str, float] = field(default_factory=dict)
    computed_tokens: int = 0

    def add(self, other: "Tally") -> None:
        self.sums.update(other.sums)
        self.counts.update(other.counts)
        self.weights |= other.weights
        self.computed_tokens += other.computed_tokens

    def metrics(self) -> Metrics:
        means = {name: total / max(self.counts[name], 1) for name, total in self.sums.items()}
        return means | {"loss": sum(weight * means[name] for name, weight in self.weights.items() if weight)}
