"""A workload in a plain loop on the stock model: its own `generate`, padded micro-batches and fused AdamW."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from workloads import LR, TURNS, Quiz


def run(job):
    work, device = job.workload, job.device
    tokenizer = AutoTokenizer.from_pretrained(job.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32).to(device.torch)
    optimizer = torch.optim.AdamW(model.parameters(), LR, weight_decay=0.0, fused=True)
    rows = job.rows() if work.rows else None
    job.between_steps()
    for step in range(job.steps):
        with torch.autocast(device.kind, torch.bfloat16, enabled=device.kind != "cpu"):
            if rows:
                samples = [chat(tokenizer, row["messages"]) for row in rows[step * work.batch :][: work.batch]]
            else:
                samples = episodes(model, tokenizer, work, step)
            accumulate(model, samples, job.settings["micro"])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        job.between_steps()


def render(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def chat(tokenizer, messages):
    """A sample is its tokens, and the weight of each in the loss."""
    tokens, asked = render(tokenizer, messages), len(render(tokenizer, messages[:-1], add_generation_prompt=True))
    return tokens, [0.0] * asked + [1.0] * (len(tokens) - asked)


def episodes(model, tokenizer, work, step):
    envs, end = [Quiz() for _ in range(work.batch * work.group)], tokenizer.eos_token_id
    firsts = [env.reset(step * work.batch + index // work.group) for index, env in enumerate(envs)]
    tokens = [render(tokenizer, [{"role": "user", "content": text}], add_generation_prompt=True) for text in firsts]
    sampled, rewards = [[0] * len(row) for row in tokens], torch.zeros(len(envs))
    for _ in range(TURNS):
        inputs = tokenizer.pad({"input_ids": tokens}, return_tensors="pt").to(model.device)
        written = model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=work.new_tokens)
        for index, reply in enumerate(written[:, inputs.input_ids.shape[1] :].tolist()):
            reply = reply[: reply.index(end) + 1] if end in reply else reply
            question, reward, done = envs[index].step(tokenizer.decode(reply, skip_special_tokens=True))
            turn = f"\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
            given = [] if done else [end] * (end not in reply) + tokenizer.encode(turn)
            tokens[index] += reply + given
            sampled[index] += [1] * len(reply) + [0] * len(given)
            rewards[index] += reward
    groups = rewards.view(-1, work.group)
    advantages = ((groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-6)).flatten().tolist()
    return [(row, [a * flag for flag in flags]) for row, flags, a in zip(tokens, sampled, advantages, strict=True)]


def accumulate(model, samples, micro):
    count = sum(weight != 0 for _, weights in samples for weight in weights)
    for start in range(0, len(samples), micro):
        columns = zip(*samples[start : start + micro], strict=True)
        tokens, weights = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True).to(model.device)
            for rows in columns
        )
        logits = model(tokens, use_cache=False).logits[:, :-1].flatten(0, 1).float()
        losses = torch.nn.functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
        (losses @ weights[:, 1:].flatten() / count).backward()
