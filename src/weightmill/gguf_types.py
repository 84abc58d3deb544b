"""The values of `dtype` that a GGUF file takes. Importing this loads no library."""

# Types that llama-quantize makes from our GGUF file.
BY_LLAMA_QUANTIZE = (
    *("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k"),
    *("q4_1", "q5_0", "q5_1", "iq4_nl", "iq4_xs"),
)
GGUF_DTYPES = ("f32", "f16", "bf16", "q8", "q4_0", *BY_LLAMA_QUANTIZE)
