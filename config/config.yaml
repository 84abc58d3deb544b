# The defaults. docs/settings.md lists every setting, and --config key=value overrides any.

# A checkpoint, a LoRA adapter, a GGUF or .pap file, or a hub id. With none, the example is built.
source:
dtype: f16
output_dir: output
models: config/models.tsv
