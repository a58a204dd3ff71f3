from typing import Annotated, Literal

from pydantic import Field

from jumar.recipe.section import Section
from jumar.recipe.train import Positive


class LaunchOptions(Section):
    ray: bool | Literal["auto"] = "auto"
    """`auto` uses Ray where RAY_ADDRESS is set, or where engines or a placement span several nodes."""
    restarts: Annotated[int, Field(ge=0)] = 0
    """How often a job whose rank crashed or hung starts again by itself, from its last checkpoint."""
    hang_seconds: Positive = 600.0
    """A rank that computes this long without finishing a pass, or does not answer, ends the job."""
    grace_seconds: Positive = 600.0
    """After SIGTERM or Ctrl-C, the ranks have this long to finish their step and save."""
