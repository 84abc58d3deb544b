# Written by dev/update-schema, from src/weightmill/settings.py.
$schema: https://json-schema.org/draft/2020-12/schema
title: Config
description: Those of a run. A row of the sheet of models may hold any but models and output_dir.
type: object
properties:
  source: {description: 'a checkpoint, LoRA adapter, GGUF or .pap file, or a hub id', type: string}
  revision: {description: the hub revision of source, type: string, default: main}
  adapter:
    description: a LoRA adapter to merge
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  adapter_revision: {description: the hub revision of adapter, type: string, default: main}
  quantized:
    description: the checkpoint that merged extends
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  quantized_revision: {description: the hub revision of quantized, type: string, default: main}
  task:
    description: 'what a GGUF file is for: generate, embed or rerank'
    anyOf:
    - {type: string, pattern: ^(generate|embed|rerank)$}
    - {type: 'null'}
    default: null
  accept:
    description: named losses to build in spite of
    type: array
    items: {type: string, pattern: ^(token_types|tokenization|stop_tokens|unknown_keys|pooling|routing|pictures|task|runtime_limits|adapter)$}
    default: []
  dtype: {description: 'the type of the weights: f16, q8, q4_k_m, fit-4.5bpw...', type: string, pattern: '^(f32|f16|bf16|q8|q4_0|q2_k|q2_k_s|q3_k_s|q3_k_m|q3_k_l|q4_k_s|q4_k_m|q5_k_s|q5_k_m|q6_k|q4_1|q5_0|q5_1|iq4_nl|iq4_xs|iq1_s|iq1_m|iq2_xxs|iq2_xs|iq2_s|iq2_m|iq3_xxs|iq3_xs|iq3_s|iq3_m|tq1_0|tq2_0|mxfp4_moe|fit-(f32|f16|bf16|q8|q4_0|q2_k|q2_k_s|q3_k_s|q3_k_m|q3_k_l|q4_k_s|q4_k_m|q5_k_s|q5_k_m|q6_k|q4_1|q5_0|q5_1|iq4_nl|iq4_xs|iq1_s|iq1_m|iq2_xxs|iq2_xs|iq2_s|iq2_m|iq3_xxs|iq3_xs|iq3_s|iq3_m|tq1_0|tq2_0|mxfp4_moe|\d{1,15}(\.\d{1,15})?(bpw|[kmgt]i?b)))$',
    default: f16}
  context_length:
    description: the context that the output declares
    anyOf:
    - {type: integer, minimum: 1}
    - {type: 'null'}
    default: null
  model_name:
    description: the name in a GGUF file and a release
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  chat_template:
    description: a Jinja file, in place of the source's
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  eos_token:
    description: the token that ends a turn
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  gguf_pre_tokenizer:
    description: llama.cpp's name for the pre-tokenizer
    anyOf:
    - {type: string, pattern: '^[A-Za-z0-9_.-]+$(?!\n)'}
    - {type: 'null'}
    default: null
  pap_version: {description: 'the version of .pap: auto, 1 or 2', type: string, pattern: ^(auto|1|2)$,
    default: auto}
  imatrix:
    description: an importance matrix from llama-imatrix
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  calibration:
    description: text, JSONL or output/calibration, for a matrix and for fitted types
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  tensor_types:
    description: PATTERN=TYPE for some tensors, or a file of them
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  device: {description: where statistics and quality are computed, type: string, pattern: '^(cpu|cuda|mps|xpu|(cuda|xpu):\d{1,3})$',
    default: cpu}
  quants:
    description: the types of a release
    type: array
    items: {type: string, pattern: '^(f32|f16|bf16|q8|q4_0|q2_k|q2_k_s|q3_k_s|q3_k_m|q3_k_l|q4_k_s|q4_k_m|q5_k_s|q5_k_m|q6_k|q4_1|q5_0|q5_1|iq4_nl|iq4_xs|iq1_s|iq1_m|iq2_xxs|iq2_xs|iq2_s|iq2_m|iq3_xxs|iq3_xs|iq3_s|iq3_m|tq1_0|tq2_0|mxfp4_moe|fit-(f32|f16|bf16|q8|q4_0|q2_k|q2_k_s|q3_k_s|q3_k_m|q3_k_l|q4_k_s|q4_k_m|q5_k_s|q5_k_m|q6_k|q4_1|q5_0|q5_1|iq4_nl|iq4_xs|iq1_s|iq1_m|iq2_xxs|iq2_xs|iq2_s|iq2_m|iq3_xxs|iq3_xs|iq3_s|iq3_m|tq1_0|tq2_0|mxfp4_moe|\d{1,15}(\.\d{1,15})?(bpw|[kmgt]i?b)))$'}
    minItems: 1
    default: [q8, q6_k, q5_k_m, q4_k_m]
  evaluation:
    description: the text on which a release's quality is measured, or none
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  max_kl:
    description: the most that a release's files may diverge
    anyOf:
    - {type: number, exclusiveMinimum: 0, maximum: 1000000.0}
    - {type: 'null'}
    default: null
  card:
    description: a Markdown file that leads the model card
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  system:
    description: the system prompt of a release's Modelfile
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  max_file_size: {description: above which a release's file is split, type: integer, minimum: 1, default: 49000000000}
  scheme: {description: 'for vllm: fp8_dynamic, fp8_block, w4a16 or nvfp4a16', type: string, pattern: ^(fp8_dynamic|fp8_block|w4a16|nvfp4a16)$,
    default: fp8_dynamic}
  mlx_bits:
    description: bits of a weight in mlx
    enum: [2, 3, 4, 5, 6, 8, 16]
    default: 4
  mlx_group_size:
    description: weights that share a scale in mlx
    enum: [32, 64, 128]
    default: 64
  mtp_prefix:
    description: the start of the names that merged adds
    anyOf:
    - {type: string}
    - {type: 'null'}
    default: null
  max_shard_size: {description: the largest new shard of merged, type: integer, minimum: 1, default: 5368709120}
  expert_bits:
    description: bits of a weight in experts
    enum: [2, 3, 4, 5, 6, 8]
    default: 4
  expert_group_size:
    description: weights that share a scale in experts
    enum: [32, 64, 128]
    default: 64
  expert_layers:
    description: the layers that experts packs
    anyOf:
    - type: array
      items: {type: integer, minimum: 0}
      minItems: 1
    - {type: 'null'}
    default: null
  expert_projections:
    description: the matrices that experts packs
    type: array
    items: {type: string, pattern: ^(gate_proj|up_proj|down_proj)$}
    minItems: 1
    default: [gate_proj, up_proj, down_proj]
  expert_layouts:
    description: 'of experts: some of files, buffers and blobs'
    type: array
    items: {type: string, pattern: ^(files|buffers|blobs)$}
    minItems: 1
    default: [files, buffers]
  targets:
    description: what a run with no target, or a row, builds
    type: array
    items: {type: string, pattern: ^(model\.pap|model\.gguf|mmproj\.gguf|imatrix\.gguf|release|mlx|model\.ncnn\.param|model\.ncnn\.bin|model_tokenizer\.bin|ggml-model\.bin|bf16|merged|experts|calibration|vllm|adapter\.gguf)$}
    minItems: 1
    default: [model.pap]
  verify: {description: whether a sheet's rows are verified, type: boolean, default: true}
  verify_memory:
    description: the memory that verification may use
    anyOf:
    - {type: integer, minimum: 1}
    - {type: 'null'}
    default: null
  cache_dir: {description: the cache, type: string, default: .weightmill}
  keep_parts: {description: whether the cache keeps what is encoded, type: boolean, default: true}
  keep_source: {description: whether a hub source's shards stay on disk, type: boolean, default: true}
  output_dir: {description: the folder of the targets, type: string, default: output}
  models: {description: the sheet of models, type: string, default: config/models.tsv}
required: []
additionalProperties: false
