"""Models that only sample: the one under `jumar rollout`, and a local judge."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

from jumar.data.chat import ChatFormat
from jumar.devices.pick import device_kind, pick_device
from jumar.errors import InputError, JumarError
from jumar.jobs.engines import judge_builder, open_pool
from jumar.jobs.samplers import built_in_sampler
from jumar.jobs.site import Site
from jumar.learner.holding import JUDGES_SHARE
from jumar.models.assets import Assets, check_context
from jumar.models.blueprint import Blueprint
from jumar.models.fused import choose_kernels
from jumar.models.hub import locate
from jumar.recipe.data import DataOptions
from jumar.recipe.model import ModelOptions
from jumar.recipe.recipe import Recipe
from jumar.rewards.judge import Chat
from jumar.rollout.stations.residents import ResidentSampler
from jumar.types import Message, Request, Sampler

_VERDICT_TOKENS = 64
_JUDGES_EXTRA_TOKENS = 4096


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

    def serve(self, recipe: Recipe, cleanup: ExitStack, memory_share: float = 1.0, index: int = 0) -> Sampler:
        device = pick_device(recipe.device, index)
        dtype = device.dtype(recipe.model.dtype)
        choose_kernels(self.assets.config, device, dtype, recipe.kernels)
        model = self.blueprint.load(device.torch, dtype)
        spare = device.memory() - sum(parameter.nbytes for parameter in model.parameters())
        sampler = cleanup.enter_context(
            closing(built_in_sampler(recipe, self.assets, device, int(spare * memory_share)))
        )
        cleanup.enter_context(sampler.serving(model))
        return sampler


class Judges:
    """Loads each judge model that the rewards name, once: beside the first rank, or on placement.judge."""

    def __init__(self, recipe: Recipe, site: Site, cleanup: ExitStack) -> None:
        self._recipe, self._site, self._cleanup = recipe, site, cleanup
        self._loaded: dict[str, Chat] = {}

    def __call__(self, path: str) -> Chat:
        if path not in self._loaded:
            if self._loaded and self._site.placement.judges:
                names = f"{next(iter(self._loaded))} and {path}"
                raise InputError(f"placement.judge holds one model, but the rewards name {names}. Give one a url.")
            self._loaded[path] = self._load(ModelOptions(path=path, hub=self._recipe.model.hub))
        return self._loaded[path]

    def check_used(self) -> None:
        if self._site.placement.judges and not self._loaded:
            raise InputError("placement.judge would leave its devices idle: no reward is a `judge` without a url.")

    def _load(self, options: ModelOptions) -> Chat:
        recipe, placement = self._recipe, self._site.placement
        data = recipe.data.model_copy(update={"template_options": {"enable_thinking": False}})
        judge = FrozenModel.check(options, data)
        # It is shown an episode, a reference answer and its instructions.
        positions = judge.assets.config.get_text_config().max_position_embeddings
        room = min(2 * data.max_length + _JUDGES_EXTRA_TOKENS, positions)
        if placement.judges:
            sampler = self._stationed(judge, options, room)
        else:
            sampler = judge.serve(recipe, self._cleanup, JUDGES_SHARE, placement.local(placement.trainer[0]))

        async def answer(messages: list[Message]) -> str:
            prompt, stops = judge.chat.prompt(messages), judge.assets.stop_tokens
            if len(prompt) + _VERDICT_TOKENS > room:
                raise JumarError(f"the judge's prompt has {len(prompt)} tokens, and it reads {room - _VERDICT_TOKENS}")
            request = Request(prompt, _VERDICT_TOKENS, seed=0, temperature=0, stop_tokens=stops)
            completion = await sampler.generate(request)
            return judge.chat.tokenizer.decode(completion.tokens.tolist(), skip_special_tokens=True)

        return answer

    def _stationed(self, judge: FrozenModel, options: ModelOptions, room: int) -> Sampler:
        recipe, device = self._recipe, device_kind(self._recipe.device)()
        dtype, sees = device.dtype_name(recipe.model.dtype), bool(judge.assets.processor)
        pool, _ = open_pool(recipe, self._site, "judge", device.kind, self._cleanup)
        build = judge_builder(recipe, self._site.placement, device.kind, dtype, options, sees, room)
        return self._cleanup.enter_context(closing(ResidentSampler(pool, build)))
