"""What a rank does once it has its device and its peers. Imports no torch."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from jumar.jobs.site import Site
from jumar.recipe.recipe import Recipe

if TYPE_CHECKING:
    from jumar.parallel.mesh import Mesh
    from jumar.runs.pulse import Pulse

Work = Callable[[Recipe, "Mesh", dict[str, str], "Pulse", Site], None]  # the dict has the device's variables
