"""The built-in sampler's time for a token beside llama.cpp's, in float32: `python benchmarks/speed/decoding.py`.

It needs `llama-batched-bench` on the path, and the `gguf` package. Only Jumar's time includes drawing the tokens.
"""

import json
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import gguf
import numpy as np
import torch
from workloads import MODEL

from jumar.devices.pick import pick_device
from jumar.inference.generation import Generation
from jumar.inference.torch_engine.engine import Engine, Limits
from jumar.models.decoder_loader import DecoderLoader
from jumar.models.hub import locate
from jumar.models.metadata import ModelMetadata
from jumar.recipe.model import ModelOptions
from jumar.types import Request

PROMPT, NEW, REPEATS = 96, 64, 3


def write_gguf(file, model):
    """With no tokenizer, and no reordering of rotary channels: the text is not read."""
    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.stock_parameters().items():
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(file, rows):
    sizes = f"-c 4096 -npp {PROMPT} -ntg {NEW} -npl {rows} -t {torch.get_num_threads()}"
    options = f"{sizes} -pps -kvu -ctk f32 -ctv f32 --output-format jsonl".split()
    done = subprocess.run(["llama-batched-bench", "-m", file, *options], capture_output=True, text=True, check=True)
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))["t_tg"] / NEW


def jumar(model, rows):
    engine = Engine(model, Limits(100_000, 2048))
    for seed in range(rows):
        engine.add(Generation(Request(np.arange(100, 100 + PROMPT, dtype=np.int32), NEW + 1, seed), str))
    engine.step()
    began = perf_counter()
    while engine.busy:
        engine.step()
    return (perf_counter() - began) / NEW


folder = locate(options := ModelOptions(path=MODEL))
loader = DecoderLoader(folder, ModelMetadata.load(folder, options).config, options, role="reference")
model = loader.load(pick_device("cpu").torch, torch.float32)
with tempfile.TemporaryDirectory() as scratch:
    write_gguf(file := Path(scratch, "model.gguf"), model)
    for rows in (1, 4, 16):
        pairs = [(llama_cpp(file, rows), jumar(model, rows)) for _ in range(REPEATS)]
        theirs, ours = (1000 * median(own) for own in zip(*pairs, strict=True))
        print(f"{rows} sequences: llama.cpp {theirs:.0f} ms a token, Jumar {ours:.0f} ms", flush=True)
