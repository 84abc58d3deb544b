$schema: https://json-schema.org/draft/2020-12/schema
description: The settings. docs/settings.md explains each, and a row of the sheet may hold any but the last two.
type: object
additionalProperties: false
properties:
  source: { type: string }
  revision: { type: string }
  dtype: &dtype
    type: string
    enum: [f32, f16, bf16, q8, q4_0, q2_k, q3_k_s, q3_k_m, q3_k_l, q4_k_s, q4_k_m, q5_k_s, q5_k_m, q6_k, q4_1, q5_0, q5_1, iq4_nl, iq4_xs, q2_k_s, iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq2_m, iq3_xxs, iq3_xs, iq3_s, iq3_m, tq1_0, tq2_0, mxfp4_moe]
  pap_version: { type: string, enum: [auto, "1", "2"] }
  context_length: { type: integer, minimum: 1 }
  gguf_pre_tokenizer: { type: string, pattern: '^[A-Za-z0-9_.-]+$' }
  imatrix: { type: string }
  calibration: { type: string }
  tensor_types: { type: string, format: assignments }
  task: { type: string, enum: [generate, embed, rerank] }
  model_name: { type: string, format: name }
  quants: { type: array, format: ordered, minItems: 1, items: *dtype }
  evaluation: { type: string }
  max_file_size: { type: integer, format: size, minimum: 1 }
  mlx_bits: { type: integer, enum: [2, 3, 4, 5, 6, 8, 16] }
  mlx_group_size: { type: integer, enum: [32, 64, 128] }
  quantized: { type: string }
  quantized_revision: { type: string }
  mtp_prefix: { type: string }
  max_shard_size: { type: integer, format: size, minimum: 1 }
  expert_bits: { type: integer, enum: [2, 3, 4, 5, 6, 8] }
  expert_group_size: { type: integer, enum: [32, 64, 128] }
  expert_layers:
    type: array
    minItems: 1
    items: { type: integer, minimum: 0 }
  expert_projections:
    type: array
    minItems: 1
    items: { type: string, enum: [gate_proj, up_proj, down_proj] }
  expert_layouts:
    type: array
    minItems: 1
    items: { type: string, enum: [files, buffers, blobs] }
  adapter: { type: string }
  adapter_revision: { type: string }
  targets:
    type: array
    minItems: 1
    items:
      type: string
      enum: [model.pap, model.gguf, mmproj.gguf, imatrix.gguf, release, mlx, model.ncnn.param, model.ncnn.bin, model_tokenizer.bin, ggml-model.bin, bf16, merged, experts]
  verify: { type: boolean }
  verify_memory: { type: integer, format: size, minimum: 1 }
  accept: { type: array, minItems: 0, items: { type: string, pattern: '^[a-z_]+$' } }
  scheme: { type: string, enum: [fp8_dynamic, fp8_block, w4a16, nvfp4a16] }
  card: { type: string }
  chat_template: { type: string }
  eos_token: { type: string }
  system: { type: string }
  device: { type: string }
  keep_source: { type: boolean }
  keep_parts: { type: boolean }
  cache_dir: { type: string }
  models: { type: string }
  output_dir: { type: string }
