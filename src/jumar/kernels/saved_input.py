"""Lets a product's backward pass make its input again, from tensors that another operator keeps anyway."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def recomputable(x: Tensor, make: Callable[..., Tensor], *sources: Tensor) -> Tensor:
    """Marks `x` as equal to `make(*sources)`, which is cheap."""
    if not x.is_inference():  # which has no version, and no backward pass
        x.__dict__["recomputed_by"] = make, sources, x._version
    return x


def save_input(ctx: Any, x: Tensor, *others: Tensor) -> None:
    ctx.make, sources, version = x.__dict__.get("recomputed_by", (None, (), None))
    if version != x._version:  # it has no mark, or has been changed in place since
        ctx.make, sources = Tensor.detach, (x,)
    ctx.sources = len(sources)
    ctx.save_for_backward(*sources, *others)


def saved_input(ctx: Any) -> tuple[Tensor, ...]:
    """What `save_input` was given."""
    saved = ctx.saved_tensors
    return ctx.make(*saved[: ctx.sources]), *saved[ctx.sources :]
