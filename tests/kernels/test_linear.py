"""Gradients that are summed in place are autograd's."""

import pytest
import torch
from torch import nn

from jumar.kernels.adapted_linear import adapted_linear
from jumar.kernels.linear import embedding, linear, sum_gradients_in_place
from jumar.kernels.rms_norm import rms_norm
from jumar.kernels.swiglu import silu_times


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("shape", [(4096,), (1, 4096), (1024, 4)])
def test_a_frequent_tokens_gradient_is_not_rounded_away_in_bfloat16(shape, in_place):
    """Added one at a time in bfloat16, a sum stops at 256 times its terms. Given int32 ids, a CPU adds as CUDA does."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.tensor([0.7, 0.1, 0.1, 0.1, 0]).multinomial(4096, True, generator=generator).view(shape).int()
    grad = torch.rand(*shape, 8, generator=generator).bfloat16()
    weight = nn.Parameter(torch.zeros(5, 8, dtype=torch.bfloat16))
    if in_place:
        sum_gradients_in_place(weight)
    for _ in range(2):
        embedding(tokens, weight, padding=2).backward(grad)
    expected = torch.stack([2 * grad[tokens == token].double().sum(0) * (token != 2) for token in range(5)])
    torch.testing.assert_close(weight.grad.double(), expected, rtol=2**-8, atol=0)


@pytest.mark.parametrize("adapted", [True, False])
def test_a_gated_input_is_not_kept_and_gives_autograds_gradients(adapted):
    generator = torch.Generator().manual_seed(0)
    shapes = (1, 5, 12), (1, 5, 12), (7, 12), (3, 12), (7, 3)
    gate, up, weight, down, lift = (torch.randn(shape, generator=generator).double() for shape in shapes)
    trained = [x.requires_grad_() for x in ((gate, up, down, lift) if adapted else (gate, up, weight))]
    stock = (nn.functional.silu(gate) * up) @ (weight + 1.5 * lift @ down if adapted else weight).T
    expected = torch.autograd.grad(stock.square().sum(), trained)

    sum_gradients_in_place(weight)
    inner, kept = silu_times(gate, up), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.data_ptr()) or x, lambda x: x):
        out = adapted_linear(inner, weight, down, lift, 1.5) if adapted else linear(inner, weight)
    out.square().sum().backward()
    assert inner.data_ptr() not in kept
    torch.testing.assert_close([out, *(x.grad for x in trained)], [stock, *expected])


def test_a_normalised_input_is_not_kept_and_gives_autograds_gradients(monkeypatch):
    monkeypatch.setattr(rms_norm, "switched_off", set())
    generator = torch.Generator().manual_seed(0)
    trained = [torch.randn(shape, generator=generator).requires_grad_() for shape in ((1, 5, 12), (12,), (7, 12))]
    x, scale, weight = trained
    stock = nn.functional.rms_norm(x.double(), (12,), scale.double(), 0.1) @ weight.double().T
    expected = torch.autograd.grad(stock.mean(), trained)

    sum_gradients_in_place(weight)
    normed, kept = rms_norm(x, scale, 0.1), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.data_ptr()) or x, lambda x: x):
        out = linear(normed, weight)
    out.mean().backward()
    assert kept and normed.data_ptr() not in kept
    torch.testing.assert_close([x.grad for x in trained], list(expected))


def test_a_model_may_change_a_product_in_place(library):
    x, weight = torch.ones(1, 3, 4, requires_grad=True), nn.Parameter(torch.ones(2, 4))
    sum_gradients_in_place(weight)
    linear(x, weight).mul_(5).sum().backward()
    assert x.grad.unique().tolist() == [10] and weight.grad.unique().tolist() == [15]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_layer_and_an_adapted_one_in_float32(library, in_place):
    generator = torch.Generator().manual_seed(0)
    shapes = (1, 70, 12), (7, 12), (7,), (7, 12), (3, 12), (7, 3)
    x, weight, bias, frozen, down, up = (torch.randn(shape, generator=generator) for shape in shapes)
    trained = [each.requires_grad_() for each in (x, weight, bias, down, up)]
    stock = x.double() @ (weight + frozen + 1.5 * up @ down).double().T + bias
    expected = torch.autograd.grad(stock.sin().sum(), trained)

    if in_place:
        sum_gradients_in_place(weight)
    for _ in range(2):
        out = adapted_linear(x, frozen, down, up, 1.5).add_(linear(x, weight, bias))
        out.sin().sum().backward()
    torch.testing.assert_close(
        [out, *(each.grad / 2 for each in trained)], [stock.float(), *expected], rtol=0, atol=1e-3
    )
