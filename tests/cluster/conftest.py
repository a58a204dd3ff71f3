import pytest

from tests.support.stations import settings, stations_under


@pytest.fixture
def rlvr(job, monkeypatch):
    """Buckets are small here, so that a layer arrives in several."""
    monkeypatch.setattr("jumar.rollout.stations.publisher.BUCKET_BYTES", 10_000)
    job.recipe(**settings(steps=4))
    yield job
    assert not stations_under()
