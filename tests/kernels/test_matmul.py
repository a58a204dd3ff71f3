"""oneDNN's products, against float64 and the stock model."""

import os
import subprocess
import sys
from itertools import product

import pytest
import torch

from jumar.devices import onednn
from jumar.devices.cpu import Cpu
from jumar.kernels.examples import ExampleSizes
from jumar.kernels.matmul import add_weight_gradient, matmul
from jumar.kernels.selection import select_kernels
from jumar.objectives.cross_entropy import CrossEntropy
from jumar.recipe.model import KernelOptions
from tests.learner.test_gradients import UNITS, expected
from tests.support import oracle
from tests.support.rig import accumulated, learner_for

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


def layouts(rows, columns):
    """Dense in each order, with gaps, and with one row repeated."""
    wide = torch.randn(2 * rows, 2 * columns, generator=torch.Generator().manual_seed(rows))
    dense = wide[:rows, :columns].contiguous()
    return dense, dense.T.contiguous().T, wide[rows:, columns:], wide[::2, ::2], wide[:1, :columns].expand(rows, -1)


@pytest.mark.parametrize("rows, inner, width", [(37, 50, 19), (1, 50, 19), (37, 1, 19), (37, 50, 1), (0, 50, 19)])
def test_a_product_and_its_gradients_in_any_layout(library, rows, inner, width):
    for x, weight in product(layouts(rows, inner) if rows else [torch.ones(0, inner)], layouts(inner, width)):
        x, weight, grad = x.requires_grad_(), weight.requires_grad_(), layouts(rows + 1, width)[3][:rows]
        found = matmul(x[None], weight)[0]
        total = add_weight_gradient(torch.ones(width, inner), grad, x.detach())
        x64, weight64, grad64 = (each.detach().double() for each in (x, weight, grad))
        torch.testing.assert_close(
            [each.double() for each in (found, *torch.autograd.grad(found, (x, weight), grad), total)],
            [x64 @ weight64, grad64 @ weight64.T, x64.T @ grad64, 1 + grad64.T @ x64],
            rtol=1e-5,
            atol=2e-5,
        )


@pytest.mark.parametrize("wish", ["auto", "reference"])
def test_a_models_gradients_are_the_stock_models(tiny, library, wish):
    learner = learner_for(tiny(), train={"micro_tokens": 75})
    select_kernels(Cpu(), torch.float32, KernelOptions(matmul=wish), ExampleSizes.usual("cpu"), [matmul])
    with torch.profiler.profile() as profile:
        actual = accumulated(learner, UNITS, CrossEntropy())[1]
    oracle.assert_same_gradients(actual, expected(tiny())[1])
    called = {event.key for event in profile.key_averages()}
    assert ("mkldnn::_linear_pointwise" in called) == (library == "oneDNN" and wish == "auto")


@pytest.mark.parametrize(
    "vendor, capability, is_chosen",
    [
        ("AuthenticAMD", "AVX512", True),
        ("HygonGenuine", "AVX512", True),
        ("AuthenticAMD", "AVX2", False),
        ("GenuineIntel", "AVX512", False),
    ],
)
def test_it_is_chosen_where_mkl_leaves_avx512_unused(tmp_path, monkeypatch, vendor, capability, is_chosen):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nvendor_id\t: {vendor}\ncpu family\t: 26\n")
    monkeypatch.setattr(onednn, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert onednn.is_faster() == is_chosen


def test_compiled_shapes_are_kept_for_a_pass_and_not_for_ever():
    code = (
        "import torch; from jumar.devices import onednn; onednn.limit_caches()\n"
        "for rows in [*range(2, 22), 2, *range(22, 130), 2]: onednn.product(torch.ones(rows, 8), torch.ones(8, 8))"
    )
    environment = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    environment["ONEDNN_VERBOSE"] = "profile_create"
    log = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert sum("cache_miss" in line and ",mb2ic8" in line for line in log.stdout.splitlines()) == 2
