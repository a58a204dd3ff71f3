import pytest
import torch

from jumar.kernels.linear import linear


@pytest.mark.parametrize("rows", [1, 4, 5, 12, 13, 64, 65])
@pytest.mark.parametrize("height", [16, 80, 50])
def test_a_product_of_few_rows_is_the_plain_one(rows, height, library):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(*shape, generator=generator) for shape in [(2 * rows, 72), (height, 36), (height,)])
    for view in (x[:rows, :36], x[None, ::2, ::2], x[:rows, :36].T.contiguous().T, x[0, :36]):
        with torch.no_grad():
            found = linear(view, weight, bias)
        torch.testing.assert_close(found, (view.double() @ weight.double().T + bias).float())
