"""One decoding step of Llama-like blocks on a CPU, in buffers and views that are made once.

Each block's weights push the interpreter out of the cache, so a call costs more than its arithmetic. The stock modules
make about twice as many calls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from jumar.families import expert_count, family_of, setting
from jumar.kernels.few_rows import FewRows, by_stretch, empty_input, suits
from jumar.kernels.rms_norm import rms_norm
from jumar.kernels.rotary import rotary
from jumar.models.attention import Attend, Scoring
from jumar.models.decoder import Decoder
from jumar.models.fused import is_silu

Call = Callable[[], object]


def has_dense_step(model: Decoder, rows: int) -> bool:
    """Adapters, hooks and `kernels: reference` need the stock modules."""
    config = model.lm.config
    if not family_of(config).llama_blocks or expert_count(config) or setting(config, "sliding_window"):
        return False
    if not model.lm.lm_head.weight.is_cpu:
        return False
    stack = model.lm.get_decoder()
    has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in stack.modules())
    layers = [layer for block in model.blocks for layer in (*_projections(block.self_attn), *_projections(block.mlp))]
    are_plain = all(type(layer) is nn.Linear and suits(rows, layer.weight) for layer in layers)
    is_fused = rms_norm.is_on("cpu") and rotary.is_on("cpu")
    return are_plain and is_fused and not has_hooks and is_silu(model.blocks[0].mlp.act_fn)


def _projections(module: nn.Module) -> list[nn.Module]:
    return [child for name, child in module.named_children() if name.endswith("_proj")]


class DenseStep:
    """Holds views of the weights, so it must not outlive them."""

    def __init__(self, model: Decoder, rows: int) -> None:
        self._stack = model.lm.get_decoder()
        attention, mlp = model.blocks[0].self_attn, model.blocks[0].mlp
        self._scoring = Scoring(attention.scaling)
        size, width = attention.head_dim, model.config.hidden_size
        widths = [attention.q_proj.out_features, attention.k_proj.out_features]
        heads = [own // size for own in widths]

        self._residual, self._normed = empty_input(rows, width), empty_input(rows, width)
        self._attended, self._inner = empty_input(rows, widths[0]), empty_input(rows, mlp.up_proj.out_features)
        new = self._residual.new_empty
        self._factor, self._ones = new(rows), new(width).fill_(1)
        self._qk, self._turned = new(rows, sum(heads), size), new(rows, sum(heads), size)  # queries, then keys
        self._cos, self._sin = new(rows, 1, size), new(rows, 1, size)
        self._q, self._k = self._turned.split(heads, 1)
        self._v = new(rows, heads[1], size)

        self._unturned = self._qk.split(heads, 1)
        self._to_heads = [
            (FewRows(self._normed, own[0].numel()), by_stretch(own.flatten(1))) for own in (*self._unturned, self._v)
        ]
        self._output, self._down = FewRows(self._attended, width), FewRows(self._inner, width)
        self._gate, self._up = (FewRows(self._normed, mlp.up_proj.out_features) for _ in range(2))
        self._blocks = [(self._before_attention(block), self._after_attention(block)) for block in model.blocks]

    def __call__(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """As `Decoder.hidden`."""
        self._residual.copy_(self._stack.embed_tokens(tokens))
        cos, sin = self._stack.rotary_emb(self._residual, positions[None])
        self._cos.copy_(cos.transpose(0, 1))
        self._sin.copy_(sin.transpose(0, 1))
        attended = self._attended.unflatten(1, self._q.shape[1:])
        for layer, (before, after) in enumerate(self._blocks):
            for call in before:
                call()
            attended.copy_(attend(layer, self._q, self._k, self._v, self._scoring))
            for call in after:
                call()
        return self._stack.norm(self._residual)

    def _before_attention(self, block: Any) -> list[Call]:
        attention, calls = block.self_attn, self._norm(block.input_layernorm)
        layers = attention.q_proj, attention.k_proj, attention.v_proj
        for layer, (product, target) in zip(layers, self._to_heads, strict=True):
            calls += [*_linear(product, layer), partial(target.copy_, product.result)]
        if hasattr(attention, "q_norm"):
            q, k = self._unturned
            calls += [lambda: q.copy_(attention.q_norm(q)), lambda: k.copy_(attention.k_norm(k))]
        (first, second), turned, sines = (x.chunk(2, -1) for x in (self._qk, self._turned, self._sin))
        return [
            *calls,
            partial(torch.mul, self._qk, self._cos, out=self._turned),
            partial(turned[0].addcmul_, second, sines[0], value=-1),
            partial(turned[1].addcmul_, first, sines[1]),
        ]

    def _after_attention(self, block: Any) -> list[Call]:
        mlp, residual = block.mlp, by_stretch(self._residual)
        return [
            *_linear(self._output, block.self_attn.o_proj),
            partial(residual.add_, self._output.result),
            *self._norm(block.post_attention_layernorm),
            *_linear(self._gate, mlp.gate_proj),
            partial(nn.functional.silu, self._gate.result, inplace=True),
            *_linear(self._up, mlp.up_proj),
            partial(torch.mul, self._gate.result, self._up.result, out=by_stretch(self._inner)),
            *_linear(self._down, mlp.down_proj),
            partial(residual.add_, self._down.result),
        ]

    def _norm(self, norm: Any) -> list[Call]:
        x, normed, factor = self._residual, self._normed, self._factor
        epsilon = x.new_tensor(norm.variance_epsilon)
        return [
            partial(torch.mul, x, x, out=normed),
            partial(torch.addmv, epsilon, normed, self._ones, alpha=1 / x.shape[1], out=factor),
            factor.rsqrt_,
            partial(torch.mul, x, factor[:, None], out=normed),
            partial(normed.mul_, norm.weight),
        ]


def _linear(product: FewRows, layer: nn.Linear) -> list[Call]:
    bias = [] if layer.bias is None else [partial(product.result.add_, by_stretch(layer.bias))]
    return [product.times(layer.weight), *bias]
