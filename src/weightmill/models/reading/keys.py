"""The keys of config.json that a family did not read: harmless, or named in a warning."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from weightmill.models.reading.fields import Fields, shown
from weightmill.sources.checkpoints.mtp import COUNT_KEYS

MOST_KEYS_SHOWN = 12

_HARMLESS = re.compile(
    r"""
    # Notes of the programs that saved or load the checkpoint
    _.* | model_type | architectures | auto_map | .*_version | (torch_)?dtype | name_or_path
    | unsloth.* | transformers\.js_config | is_llama_config | torchscript | use_bfloat16
    | tf_legacy_loss | custom_pipelines | model_name
    # Read with the weights or with the tokenizer
    | quantization_config | quantization | compression_config | transformers_weights
    | .*_token_(id|ids|index) | tokenizer_class | tokenizer_padding_side
    | model_max_length | max_sequence_length
    # Training
    | .*(dropout|pdrop|layerdrop).* | initializer_(range|factor) | init_std
    | gradient_checkpointing | pretraining_tp | ep_size | .*aux_loss.* | seq_aux | .*z_loss.*
    | router_jitter_noise | finetuning_task | problem_type | id2label | label2id | num_labels
    | summary_.* | neftune_noise_alpha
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


def note_unread(
    fields: Fields, harmless: Collection[str], outer: Iterable[tuple[str, Any]] = ()
) -> None:
    """`outer` are the unread values of a config that holds these fields."""
    unread = [
        f"{shown(key)}: {shown(value)}"
        for key, value in (*fields.unread(), *outer)
        if key not in (*harmless, *COUNT_KEYS)
        and not _HARMLESS.fullmatch(key)
        and (value or not _HARMLESS_WHEN_OFF.fullmatch(key))
    ]
    if unread:
        more = f" and {len(unread) - MOST_KEYS_SHOWN} more" * (len(unread) > MOST_KEYS_SHOWN)
        fields.warn(
            f"weightmill does not know {', '.join(unread[:MOST_KEYS_SHOWN])}{more} for this "
            "family, and converts the model as if without. Verify the output."
        )
