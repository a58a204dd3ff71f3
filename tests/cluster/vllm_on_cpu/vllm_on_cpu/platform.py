from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    def is_sleep_mode_available(self):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        from vllm.config import CompilationMode, CUDAGraphMode

        cache, compilation = vllm_config.cache_config, vllm_config.compilation_config
        vllm_config.parallel_config.worker_cls = "vllm_on_cpu.worker.Worker"
        vllm_config.model_config.enforce_eager = True
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
        compilation.custom_ops = ["none"]
        super().check_and_update_config(vllm_config)
        cache.block_size, cache.kv_cache_memory_bytes = 16, cache.kv_cache_memory_bytes or 512 << 20
