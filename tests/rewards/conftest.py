import asyncio

import pytest

from jumar.recipe.reward import GradingOptions
from jumar.rewards.grader import Grader


@pytest.fixture
def grade():
    """Grades (response, row) pairs at once. An error is returned in its reward's place."""

    def run(reward, pairs, local_model=None, **options):
        grader = Grader(reward, GradingOptions(**options), local_model)

        async def together():
            return await asyncio.gather(*(grader.grade(*pair) for pair in pairs), return_exceptions=True)

        try:
            for _, row in pairs:
                grader.check_row(row, "rows.jsonl:1")
            return asyncio.run(together())
        finally:
            grader.close()

    return run
