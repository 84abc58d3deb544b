"""Model, tokenizer and configuration in one .pap file."""
