"""output/vllm: a compressed-tensors folder, for vLLM, SGLang and transformers."""
