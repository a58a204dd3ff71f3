from jumar.recipe.section import Count, Section


class ProfileOptions(Section):
    steps: list[Count] = []
    """Steps to record as Chrome traces in the run's `profile/` folder."""
