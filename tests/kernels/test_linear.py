"""Gradients that are summed in place are autograd's."""

import pytest
import torch
from torch import nn

from jumar.kernels.linear import embedding, sum_gradients_in_place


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
