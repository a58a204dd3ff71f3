from jumar.recipe.section import Section

RewardOptions = str


class GradingOptions(Section):
    timeout: float = 10.0
    """Seconds that grading one response may take."""
