"""The keys of config.json that a family did not read: harmless, or refused."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from weightmill import losses
from weightmill.models.reading.fields import Fields, shown
from weightmill.sources.checkpoints.mtp import COUNT_KEYS

MOST_KEYS_SHOWN = 12
# A test holds each family to every field of its class in this release of transformers.
TRANSFORMERS = (5, 27)

_HARMLESS = re.compile(
    r"""
    # Notes of the programs that saved or load the checkpoint
    _.* | model_type | architectures | auto_map | model_file | .*_version | (torch_)?dtype
    | name_or_path | unsloth.* | transformers\.js_config | is_llama_config | torchscript
    | use_bfloat16 | tf_legacy_loss | custom_pipelines | model_name | sentence_transformers
    | language_model_only
    | (axolotl|trl|peft|swift|llama_?factory|mergekit|liger|use_liger|bitsandbytes|mlx)(_.*)?
    # Read with the weights or with the tokenizer
    | quantization_config | quantization | compression_config | transformers_weights
    | .*_token_(id|ids|index) | tokenizer_class | tokenizer_padding_side
    | model_max_length | max_sequence_length
    # Training
    | .*(dropout|pdrop|layerdrop).* | initializer_(range|factor) | init_std
    | gradient_checkpointing | pretraining_tp | ep_size | .*aux_loss.* | seq_aux | .*z_loss.*
    | router_jitter_noise | finetuning_task | problem_type | id2label | label2id | num_labels
    | summary_.* | neftune_noise_alpha | loss_type | keys_to_ignore_at_inference
    | use_reentrant.* | hidden_sizes | max_seq_length
    # How transformers runs the model, and what it returns
    | use_cache | cache_implementation | attn_implementation | use_flash_att(n|ention).*
    | chunk_size_feed_forward | num_logits_to_keep | return_dict.*
    | output_(attentions|hidden_states|router_logits|scores|past)
    # Defaults for generation
    | task_specific_params | prefix | (max|min)_(length|new_tokens) | do_sample | early_stopping
    | num_(beams|beam_groups|return_sequences) | temperature | (top|typical)_p | top_k
    | (repetition|length|diversity)_penalty | exponential_decay_length_penalty
    | .*no_repeat_ngram_size | bad_words_ids | (begin_)?suppress_tokens | remove_invalid_values
    # The vision side's, which SmolVLM keeps in its text_config
    | perceiver_config | pixel_shuffle_factor
    # YaRN's note that the model was trained with it
    | rope_\w+\.finetuned
    """,
    re.VERBOSE,
)
# Options of other families, which fine-tunes inherit switched off.
_HARMLESS_WHEN_OFF = re.compile(
    r"\w+_bias|is_decoder|is_encoder_decoder|add_cross_attention|tie_encoder_decoder|pruned_heads"
    r"|rope_interleaved|use_sliding_window|use_mrope|use_bidirectional_attention|clip_qkv"
    r"|qk_layer_norms|use_resampler"
)


def unknown_keys(unread: Iterable[tuple[str, Any]], harmless: Collection[str]) -> dict[str, Any]:
    return {
        key: value
        for key, value in unread
        if not any(re.fullmatch(pattern, key) for pattern in (*harmless, *COUNT_KEYS))
        and not _HARMLESS.fullmatch(key)
        and (value or not _HARMLESS_WHEN_OFF.fullmatch(key))
    }


def other_reader(config: Mapping[str, Any]) -> str | None:
    """The code that may compute by keys which the transformers that we know would ignore."""
    if config.get("auto_map") or config.get("model_file"):  # The second is mlx-lm's.
        return "the checkpoint's own code"
    version = re.match(r"(\d{1,4})\.(\d{1,4})", str(config.get("transformers_version")))
    if version and (int(version[1]), int(version[2])) > TRANSFORMERS:
        return f"transformers {version[0]}, which saved it,"
    return None


def refuse_unknown(where: str, unknown: Mapping[str, Any], reader: str | None) -> None:
    if unknown and reader:
        listed = [f"{shown(key)}: {shown(value)}" for key, value in unknown.items()]
        more = f" and {len(listed) - MOST_KEYS_SHOWN} more" * (len(listed) > MOST_KEYS_SHOWN)
        losses.refuse(
            "unknown_keys",
            f"{where}: weightmill does not know {', '.join(listed[:MOST_KEYS_SHOWN])}{more} for "
            f"this family, and {reader} may compute otherwise with that.",
        )


def note_unread(fields: Fields, harmless: Collection[str], config: Mapping[str, Any] = {}) -> None:
    """`config` is the whole one, of which `fields` are a part."""
    refuse_unknown(fields.where, unknown_keys(fields.unread(), harmless), other_reader(config))
