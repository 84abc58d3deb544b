"""The graph, weights and tokenizer of llama2-infer."""
