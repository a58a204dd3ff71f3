"""The workloads, and rows for them where no data folder is given."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LR, TURNS = 1e-6, 6


@dataclass(frozen=True)
class Workload:
    task: str
    rows: str | None  # the file's name
    batch: int
    new_tokens: int = 0
    peer: str = "trl"
    settings: list[dict] = field(default_factory=list)  # the peer's candidates; the best on two CPU cores is first
    group: int = 8  # samples of a prompt
    lora_rank: int = 0
    moe: bool = False
    taught: bool = False  # by a teacher, with no reward


def micro(*sizes, **more):
    return [{"micro": size, **more} for size in sizes]


PAGED, PACKED = {"continuous_batching": True}, {"packed": True}
WORKLOADS = {
    "rlvr-fewshot": Workload("rlvr", "rlvr-fewshot.jsonl", 2, 48, settings=micro(2, 1, 4, 16) + micro(4, **PAGED)),
    "rlvr-long": Workload("rlvr", "rlvr-long.jsonl", 2, 128, settings=micro(2, 4, 8, 16) + micro(4, **PAGED)),
    "dpo": Workload("dpo", "dpo.jsonl", 4, settings=micro(1, 2, 4)),
    "sft": Workload("sft", "sft.jsonl", 16, settings=micro(1, 2, 4, 16) + micro(2, 4, 16, **PACKED)),
    "lora": Workload("sft", "sft.jsonl", 16, settings=micro(2, 1, 4, 16) + micro(2, 4, **PACKED), lora_rank=16),
    "distill": Workload("rlvr", "rlvr-long.jsonl", 8, 128, settings=micro(1, 2, 4, 8), group=1, taught=True),
    "multi-turn": Workload("agentic", None, 1, 12, peer="stock", settings=micro(2, 1, 4, 8)),
    "moe": Workload("sft", "sft.jsonl", 16, peer="stock", settings=micro(4, 1, 8, 16), moe=True),
}


def digit_share(response, row=None):
    """A reward that differs within nearly every group, so that no sample's backward pass can be skipped."""
    return sum(map(str.isdigit, response)) / max(len(response), 1)


class Quiz:
    """Asks one sum after another, whatever the replies."""

    def reset(self, seed):
        self.random, self.turn = random.Random(seed), 0
        return "Answer each question with a number. " + problem(self.random, 3)[0]

    def step(self, reply):
        self.turn += 1
        return problem(self.random, 1)[0], digit_share(reply) + len(reply) / 1000, self.turn == TURNS


def problem(draw, steps):
    """A word problem and its worked answer."""
    things = draw.choice(["apples", "bricks", "stamps", "tickets", "marbles", "crates"])
    total = draw.randint(20, 90)
    question, answer = f"A shop starts the week with {total} {things}.", ""
    for day in draw.sample(["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"], steps):
        more = draw.randint(2, 60)
        question += f" On {day} it gets {more} more."
        answer += f"After {day}'s delivery it has {total} + {more} = {total + more} {things}.\n"
        total += more
    return f"{question} How many {things} does it have then?", f"{answer}The answer is {total}."


def write_rows(folder: Path, count: int = 512) -> None:
    draw = random.Random(0)

    def chat():
        question, answer = problem(draw, draw.randint(2, 5))
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    shots = chat() + chat() + chat()
    makers = {
        "sft.jsonl": lambda: {"messages": chat()},
        "dpo.jsonl": lambda: {"prompt": (right := chat())[:1], "chosen": right[1:], "rejected": chat()[1:]},
        "rlvr-long.jsonl": lambda: {"messages": chat()[:1], "ground_truth": "0"},
        "rlvr-fewshot.jsonl": lambda: {"messages": shots + chat()[:1], "ground_truth": "0"},
    }
    for name, make in makers.items():
        (folder / name).write_text("".join(json.dumps(make()) + "\n" for _ in range(count)))


def write_dense(folder: Path) -> None:
    """A random model of SmolLM2-135M's shape. Its tokenizer is learnt from made-up rows, and filled to full size."""
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    from jumar.diagnose.selftest.inputs import byte_tokenizer

    draw, size = random.Random(0), 49_152
    learnt = byte_tokenizer().train_new_from_iterator(("\n".join(problem(draw, 5)) for _ in range(200)), 600)
    state = json.loads(learnt.backend_tokenizer.to_str())
    state["model"]["vocab"] |= {f"w{id}{'x' * (id % 4)}": id for id in range(len(learnt), size)}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(state)),
        eos_token=learnt.eos_token,
        pad_token=learnt.eos_token,
        chat_template=learnt.chat_template,
    )
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    ids = {"vocab_size": size, "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", tie_word_embeddings=True, **shape, **heads, **ids)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_moe(folder: Path, dense: str) -> None:
    """A random Qwen3-MoE of about SmolLM2's size, with its tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(dense)
    shape = {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 2}
    experts = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    config = AutoConfig.for_model("qwen3_moe", vocab_size=len(tokenizer), tie_word_embeddings=True, **shape, **experts)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_teacher(folder: Path, student: str) -> None:
    """The student with noise in its weights. Their values don't matter to speed, so long as the two models differ."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(student, dtype=torch.float32)
    for weight in model.parameters():
        weight.data.mul_(1 + 0.02 * torch.randn_like(weight))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(student).save_pretrained(folder)
