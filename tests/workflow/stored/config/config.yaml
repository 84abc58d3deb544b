source: checkpoint
revision: main
dtype: q8
pap_version: auto
context_length:
gguf_pre_tokenizer:
quantized:
quantized_revision: main
mtp_prefix:
max_shard_size: 5GiB
expert_bits: 4
expert_group_size: 64
expert_layers: [0, 1]
expert_projections: [gate_proj, up_proj, down_proj]
expert_layouts: [files, buffers, blobs]
adapter:
adapter_revision: main
targets: [model.pap]
verify: false
verify_memory: 8GB
keep_parts: true
cache_dir: .weightmill
models: config/models.tsv
output_dir: output
