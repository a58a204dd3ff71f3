"""A batch of clips through diffusers' Wan transformer, at the noise levels and seeds that the trainer drew."""

import math
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import mse_loss, pad

from jumar.diagnose.verify.reference.stock import summing_gradients
from jumar.diagnose.verify.sketch import Array
from jumar.diagnose.verify.trace import Rows, Tap, Trace, assembled, starts_of
from jumar.recipe.diffusion import DiffusionOptions

_TEXT_TOKENS, _TIMESTEPS = 512, 1000


def inputs_of(clip: Any) -> dict[str, Tensor]:
    text = load_file(clip.caption)["text"]
    stored = load_file(clip.video) | {"text": pad(text, (0, 0, 0, _TEXT_TOKENS - len(text)))}
    return {name: tensor[None].float() for name, tensor in sorted(stored.items())}


def run_clips(model: Any, clips: list[Any], options: DiffusionOptions) -> Trace:
    tap, gradients, starts, total = Tap(), dict[str, Array](), starts_of(clips), 0.0
    dtype, tap.on = model.proj_out.weight.dtype, True
    with tap.installed(model), summing_gradients(model, gradients):
        for clip, start in zip(clips, starts, strict=False):
            tap.text = Rows(len(clip), np.arange(len(clip)), start + np.arange(len(clip)))
            inputs = inputs_of(clip)
            clean = inputs["latents"]
            noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(clip.noise_seed))
            noisy = (1 - clip.sigma) * clean + clip.sigma * noise
            noisy = torch.cat([noisy, inputs["condition"]], dim=1) if "condition" in inputs else noisy
            image = inputs["image"].to(dtype) if "image" in inputs else None
            timestep = torch.tensor([_TIMESTEPS * clip.sigma])
            velocity = model(noisy.to(dtype), timestep, inputs["text"].to(dtype), image).sample.float()
            loss = _weight(clip.sigma, options) * mse_loss(velocity, noise - clean) / len(clips)
            loss.backward()
            total += loss.item()
    trace = assembled(tap.pieces, starts[-1])
    trace.gradients, trace.numbers = gradients, {"loss": total}
    return trace


def _weight(sigma: float, options: DiffusionOptions) -> float:
    """A bell that is zero at both ends, and 1 on average over the levels that are drawn."""
    if options.weighting == "none":
        return 1.0
    levels = (torch.arange(_TIMESTEPS, dtype=torch.float64) + 0.5) / _TIMESTEPS
    levels = torch.special.ndtri(levels).sigmoid() if options.timesteps == "logit_normal" else levels
    sigmas = torch.cat([torch.tensor([sigma]), options.shift / (options.shift - 1 + 1 / levels)])
    bell = (-2 * (sigmas - 0.5) ** 2).exp() - math.exp(-0.5)
    return (bell[0] / bell[1:].mean()).item()
