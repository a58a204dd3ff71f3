from typing import Literal

from jumar.recipe.section import Section


class TrackingOptions(Section):
    to: list[Literal["tensorboard", "wandb", "swanlab"]] = ["tensorboard"]
    """Where metrics go besides metrics.jsonl. Each service reads its key from its own variable or login."""
    project: str = "jumar"
    name: str | None = None
    """Unset, the name of the run folder."""
    aliases: dict[str, str] = {}
    """Further names for the trackers, each with its metric: {acc/*: eval/*/accuracy, minutes: seconds / 60}."""
