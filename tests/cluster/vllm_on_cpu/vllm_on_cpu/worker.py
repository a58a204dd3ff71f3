"""vLLM's CPU worker, with the habits of vllm-ascend 0.23.0's: how it sleeps, wakes and makes its sampler."""

import torch
from vllm.v1.sample.sampler import Sampler
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_on_cpu import kernels

kernels.install()


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        self.model_runner.sampler = Sampler()  # whatever `logprobs_mode` says

    def determine_available_memory(self):
        return self.cache_config.kv_cache_memory_bytes  # with no trial pass, which takes long

    def _maybe_get_memory_pool_context(self, tag):
        return torch.device("cpu")

    @torch.inference_mode()
    def sleep(self, level=1):
        model = self.get_model()
        caches = [part for cache in self.model_runner.kv_caches for part in (cache if type(cache) is list else [cache])]
        # Buffers are saved and restored, but no other tensor that was made with the model is.
        for tensor in (*model.parameters(), *getattr(model, "deepstack_input_embeds", ()), *caches):
            tensor.data.normal_()

    def wake_up(self, tags=None):
        if tags is None or "weights" in tags:
            for name, weight in list(self.get_model().named_parameters()):
                owner, _, key = name.rpartition(".")
                if key in ("w13_weight", "w2_weight"):
                    swapped = torch.nn.Parameter(weight.transpose(1, 2), requires_grad=False)
                    setattr(self.get_model().get_submodule(owner), key, swapped)
