"""Training and post-training of language models on Ascend NPUs, CUDA and CPU."""
