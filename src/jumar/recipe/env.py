from jumar.recipe.section import Count, Section


class EnvOptions(Section):
    name: str
    """A built-in name, or `file.py:Class`."""
    max_turns: Count = 10
    """The most replies in an episode."""
