"""Metrics of a set of episodes, overall and by domain or environment."""

from math import comb
from statistics import fmean

from jumar.rollout.episode import Group, graded
from jumar.types import Metrics


def summarise(groups: list[Group], pass_at_k: bool = False) -> Metrics:
    metrics = _summary(groups, pass_at_k)
    for tag in sorted({group[0].tag for group in groups if group[0].tag}):
        tagged = _summary([group for group in groups if group[0].tag == tag], pass_at_k)
        metrics |= {f"{tag}/{name}": value for name, value in tagged.items()}
    return metrics


def _summary(groups: list[Group], pass_at_k: bool) -> Metrics:
    episodes = [episode for group in groups for episode in graded(group)]
    turns = [turn for episode in episodes for turn in episode.turns]
    is_game = any(episode.success is not None for episode in episodes)
    columns: dict[str, list[float]] = {
        "reward": [episode.reward for episode in episodes],
        "success" if is_game else "accuracy": [episode.solved for episode in episodes],
        "cut_off": [episode.cut_off for episode in episodes],
        "reply_tokens": [turn.span.stop - turn.span.start for turn in turns if turn.sample is not None],
        "valid_actions": [turn.valid for turn in turns if turn.valid is not None],
        "turns": [len(episode.turns) for episode in episodes] if is_game or len(turns) > len(episodes) else [],
    }
    size = max(map(len, groups), default=0)
    if pass_at_k and size > 1:
        counts = [(len(members), sum(episode.solved for episode in members)) for members in map(graded, groups)]
        for k in sorted({size, *(1 << power for power in range(size.bit_length()))}):
            # The chance that k of the n samples, drawn without replacement, include a right one.
            columns[f"pass@{k}"] = [1 - comb(n - right, k) / comb(n, k) for n, right in counts if n >= k]
    metrics = {name: fmean(values) for name, values in columns.items() if values}
    return metrics | {"errors": sum(map(len, groups)) - len(episodes)}
