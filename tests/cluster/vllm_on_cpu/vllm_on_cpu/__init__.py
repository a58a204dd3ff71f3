"""vLLM's wheel has CUDA kernels only. This supplies, in plain PyTorch, the few that its CPU platform needs."""

import os


def register():
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or each worker wants a NUMA node
    return "vllm_on_cpu.platform.Platform"
