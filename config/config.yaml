# The defaults. docs/settings.md lists every setting, and --config key=value overrides any.

# A checkpoint folder or file, a .pap file or a hub id. With none, the embedded example is built.
source:
dtype: f16
output_dir: output
models: config/models.tsv
