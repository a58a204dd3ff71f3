"""The layouts that must all give one result."""

import importlib.util

import pytest

from tests.support.ranks import mesh_for
from tests.support.rig import learner_for


def layout(size, **parallel):
    """A test's parameters `size, parallel`."""
    absent = parallel.get("backend") == "deepspeed" and not importlib.util.find_spec("deepspeed")
    name = "-".join([f"{size}ranks", *(f"{key}={value}" for key, value in parallel.items())])
    return pytest.param(size, parallel, id=name, marks=pytest.mark.skipif(absent, reason="needs the deepspeed extra"))


BACKENDS = [
    layout(2),
    layout(2, backend="fsdp1"),
    layout(2, backend="ddp"),
    *(layout(2, backend="deepspeed", zero_stage=stage) for stage in (1, 2, 3)),
]
FULLY_SHARDED = [*BACKENDS[:2], BACKENDS[-1]]
OFFLOADED = [
    layout(2, offload=True),
    *(layout(2, backend="deepspeed", zero_stage=stage, offload=True) for stage in (1, 2, 3)),
]
MIXED = layout(4, sequence=2, expert=2, replicas=2)


def learner_on(parallel, folder, **blocks):
    return learner_for(folder, mesh=mesh_for(**parallel), parallel=parallel, **blocks)
