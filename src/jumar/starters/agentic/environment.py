import random

WORDS = ["apple", "river", "stone", "cloud", "tiger", "piano", "lemon", "chair", "ocean", "bread", "glass", "honey"]


class Echo:
    """Asks for one word a turn. An instance lives for one episode."""

    def __init__(self, words: int) -> None:
        self.count = words

    def reset(self, seed: int) -> str:
        self.left = random.Random(seed).sample(WORDS, self.count)
        return self._ask()

    def step(self, reply: str) -> tuple[str, float, bool]:
        """The next observation, the reward, and whether the episode is over."""
        word = self.left.pop()
        reward = len(word) / len(reply) if word in reply.lower() else 0.0
        return self._ask() if self.left else "", reward / self.count, not self.left

    def _ask(self) -> str:
        return f"Repeat this word: {self.left[-1]}"
