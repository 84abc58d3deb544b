"""Qwen3.5's text model: Qwen3-Next's layers with separate projections, and an MTP layer."""

from dataclasses import replace
from functools import partial

from weightmill.models.gguf import delta_net
from weightmill.models.gguf.delta_net import Config
from weightmill.models.gguf.draft import Draft
from weightmill.models.reading.family import Family
from weightmill.models.reading.fields import MOST_WIDTH, Fields
from weightmill.tensors.recipes.arithmetic import add_one
from weightmill.tensors.recipes.views import permutation, take

DEFAULTS = {
    **delta_net.DEFAULTS,
    **{"vocab_size": 248320, "intermediate_size": 12288, "num_key_value_heads": 4},
}
# Published configs spell out what transformers builds in.
BUILT_IN = {"attn_output_gate": True, "mlp_only_layers": [], "mtp_use_dedicated_embeddings": False}


def read_config(fields: Fields) -> Config:
    config = delta_net.read_config(fields)
    for key, value in BUILT_IN.items():
        if fields.get(key, value) != value:
            fields.refuse(key, f"{str(value).lower()} in this family")
    scaling = fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    scaling.known("mrope_interleaved")
    if not scaling.given("mrope_section"):
        return replace(config, sections=(11, 11, 10))
    return replace(
        config, sections=scaling.whole_numbers("mrope_section", most=MOST_WIDTH, count=3)
    )


def place(config: Config, file: Draft) -> None:
    d = config.d_model
    # llama.cpp drafts with one MTP layer only.
    has_mtp = file.saved.has("mtp.fc.weight") and not file.saved.has(
        "mtp.layers.1.input_layernorm.weight"
    )
    delta_net.add_config(file, config, mtp_layers=int(has_mtp))
    file.writer.add_rope_dimension_sections([*_sections(config), 0])
    delta_net.place_stack(file, config, _place_linear_attention)
    if has_mtp:
        mtp = file.within(f"blk.{config.n_layer}.", "mtp.")
        delta_net.place_layer(mtp.within("", "layers.0."), config, attends=True)
        mtp.copy("nextn.eh_proj", "fc", d, 2 * d)
        mtp.copy("nextn.enorm", "pre_fc_norm_embedding", d, step=add_one)
        mtp.copy("nextn.hnorm", "pre_fc_norm_hidden", d, step=add_one)
        mtp.copy("nextn.shared_head_norm", "norm", d, step=add_one)
    file.copy("output_norm", "norm", d, step=add_one)


def _sections(config: Config) -> tuple[int, ...]:
    """In text, all three positions are the same, so any sections do that reach every pair.

    llama.cpp deals the pairs out in turn, and does not rotate one whose section is used up.
    """
    total = sum(config.sections)
    if 0 < total <= config.head_dim and all(i < 3 * config.sections[i % 3] for i in range(total)):
        return config.sections
    return (1, 1, 1)


def _place_linear_attention(block: Draft, config: Config) -> None:
    # transformers keeps a key head's value heads together. llama.cpp repeats all key heads in turn.
    heads = permutation((config.key_heads, config.value_heads // config.key_heads), (1, 0))
    for name, module, order in (
        ("attn_qkv", "in_proj_qkv", config.mixed_order(heads)),
        ("attn_gate", "in_proj_z", config.channels(heads)),
        ("ssm_beta", "in_proj_b", heads),
        ("ssm_alpha", "in_proj_a", heads),
    ):
        block.copy(name, module, len(order), config.d_model, step=partial(take, order=order))
    delta_net.place_recurrence(block, config, heads)


FAMILY = Family(
    "Qwen3.5",
    read_config,
    DEFAULTS,
    architecture="qwen35",
    place=place,
    harmless=("mamba_ssm_dtype",),
)
