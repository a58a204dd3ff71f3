from pathlib import Path

import pytest

from jumar.compat.convert import convert
from jumar.recipe.load import overridden
from jumar.recipe.yaml_text import write_yaml


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """`converted(config, *arguments, **changes)`. In the name of a change, `__` is a dot."""
    file = Path(tmp_path_factory.mktemp("config"), "job.yaml")

    def convert_fields(config, *arguments, **changes):
        file.write_text(write_yaml(overridden(config, ((k.replace("__", "."), v) for k, v in changes.items()))))
        return convert([str(file), *arguments])

    return convert_fields
