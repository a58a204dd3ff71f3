import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more, and tests run side by side
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, **config)` is the folder of a small random model, saved by transformers."""
    from tests.support.models import save_tiny

    folders = {}

    def folder_of(family="qwen3", **config):
        key = repr((family, sorted(config.items())))
        if key not in folders:
            folders[key] = save_tiny(tmp_path_factory.mktemp(family), family, **config)
        return folders[key]

    return folder_of
