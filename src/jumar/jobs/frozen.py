"""Models that only sample: the one under `jumar rollout`, and a local judge."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

from jumar.data.chat import ChatFormat
from jumar.devices.pick import pick_device
from jumar.jobs.samplers import built_in_sampler
from jumar.models.assets import Assets, check_context
from jumar.models.blueprint import Blueprint
from jumar.models.fused import choose_kernels
from jumar.models.hub import locate
from jumar.recipe.data import DataOptions
from jumar.recipe.model import ModelOptions
from jumar.recipe.recipe import Recipe
from jumar.rewards.judge import Chat
from jumar.types import Message, Request, Sampler

_VERDICT_TOKENS = 64
_JUDGES_SHARE = 0.05  # of the device's spare memory, for its cache


@dataclass(frozen=True)
class FrozenModel:
    assets: Assets
    chat: ChatFormat
    blueprint: Blueprint

    @classmethod
    def check(cls, options: ModelOptions, data: DataOptions) -> "FrozenModel":
        folder = locate(options)
        assets = Assets.load(folder, options)
        check_context(assets.config, options.path, data.max_length)
        chat = ChatFormat.of(assets, data)
        assets.stop_also_at(chat.stop_tokens)
        return cls(assets, chat, Blueprint(folder, assets.config, options, role="reference"))

    def serve(self, recipe: Recipe, cleanup: ExitStack, memory_share: float = 1.0) -> Sampler:
        device = pick_device(recipe.device)
        dtype = device.dtype(recipe.model.dtype)
        choose_kernels(self.assets.config, device, dtype, recipe.kernels)
        model = self.blueprint.load(device.torch, dtype)
        spare = device.memory() - sum(parameter.nbytes for parameter in model.parameters())
        sampler = cleanup.enter_context(
            closing(built_in_sampler(recipe, self.assets, device, int(spare * memory_share)))
        )
        cleanup.enter_context(sampler.serving(model))
        return sampler


def local_judge(recipe: Recipe, cleanup: ExitStack, path: str) -> Chat:
    options = ModelOptions(path=path, hub=recipe.model.hub)
    judge = FrozenModel.check(options, recipe.data.model_copy(update={"template_options": {"enable_thinking": False}}))
    sampler = judge.serve(recipe, cleanup, _JUDGES_SHARE)

    async def answer(messages: list[Message]) -> str:
        prompt, stops = judge.chat.prompt(messages), judge.assets.stop_tokens
        completion = await sampler.generate(Request(prompt, _VERDICT_TOKENS, seed=0, temperature=0, stop_tokens=stops))
        return judge.chat.tokenizer.decode(completion.tokens.tolist(), skip_special_tokens=True)

    return answer
