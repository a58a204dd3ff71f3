from jumar.recipe.section import Count, Section


class DataOptions(Section):
    train: str | None = None
    """A file, folder, glob or hub data set."""
    eval: str | None = None
    """Held-out rows."""
    shuffle: bool = True
    """False reads rows in file order."""
    max_length: Count = 4096
    """The most tokens in a sample, prompt and response together."""
