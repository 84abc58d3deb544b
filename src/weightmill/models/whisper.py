"""Whisper, under the tensor names of OpenAI's implementation, which whisper.cpp uses too."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from weightmill.dtypes import FLOATS
from weightmill.errors import Problems, WeightmillError, WrongTarget
from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.checkpoints.files import read_json
from weightmill.sources.tokenizers.byte_level import to_bytes
from weightmill.sources.tokenizers.declarations import well_formed
from weightmill.tensors.recipes.tensor import Tensor

MOST_LAYERS = 1024
LARGEST_SIZE = 1 << 24
EMBEDDING = "decoder.token_embedding.weight"
OUTPUT = "proj_out.weight"


@dataclass(frozen=True)
class WhisperConfig:
    """Named as in config.json. The defaults are transformers' own, for keys that it leaves out."""

    vocab_size: int = 51865
    num_mel_bins: int = 80
    d_model: int = 384
    max_source_positions: int = 1500
    encoder_layers: int = 4
    encoder_attention_heads: int = 6
    encoder_ffn_dim: int = 1536
    max_target_positions: int = 448
    decoder_layers: int = 4
    decoder_attention_heads: int = 6
    decoder_ffn_dim: int = 1536


@dataclass(frozen=True)
class Whisper:
    config: WhisperConfig
    activation: str
    tensors: Mapping[str, Tensor]  # in the order of `slots`
    tokens: tuple[bytes, ...]  # the text tokens; languages, tasks and timestamps follow them
    output: Tensor | None  # proj_out, where the checkpoint stores it beside the embedding
    named_ids: tuple[tuple[str, int], ...]  # each token and id that any of the files pairs
    front_end: Mapping[str, Any]  # the feature extractor's settings


class Slot(NamedTuple):
    name: str
    source: str  # transformers' name, after "model."
    shape: tuple[int, ...]


def slots(config: WhisperConfig) -> Iterator[Slot]:
    """Every tensor of the model."""
    d = config.d_model
    yield from _module("encoder.conv1", "encoder.conv1", (d, config.num_mel_bins, 3))
    yield from _module("encoder.conv2", "encoder.conv2", (d, d, 3))
    yield _positions("encoder", config.max_source_positions, d)
    for layer in range(config.encoder_layers):
        yield from _block("encoder", layer, d, config.encoder_ffn_dim)
    yield from _module("encoder.ln_post", "encoder.layer_norm", (d,))

    yield Slot(EMBEDDING, "decoder.embed_tokens.weight", (config.vocab_size, d))
    yield _positions("decoder", config.max_target_positions, d)
    for layer in range(config.decoder_layers):
        yield from _block("decoder", layer, d, config.decoder_ffn_dim)
    yield from _module("decoder.ln", "decoder.layer_norm", (d,))


def _module(name: str, source: str, shape: tuple[int, ...]) -> Iterator[Slot]:
    yield Slot(f"{name}.weight", f"{source}.weight", shape)
    yield Slot(f"{name}.bias", f"{source}.bias", shape[:1])


def _positions(side: str, count: int, d: int) -> Slot:
    return Slot(f"{side}.positional_embedding", f"{side}.embed_positions.weight", (count, d))


def _block(side: str, layer: int, d: int, d_ff: int) -> Iterator[Slot]:
    block, source = f"{side}.blocks.{layer}", f"{side}.layers.{layer}"
    yield from _attention(f"{block}.attn", f"{source}.self_attn", d)
    if side == "decoder":
        yield from _attention(f"{block}.cross_attn", f"{source}.encoder_attn", d)
    yield from _module(f"{block}.mlp.0", f"{source}.fc1", (d_ff, d))
    yield from _module(f"{block}.mlp.2", f"{source}.fc2", (d, d_ff))
    yield from _module(f"{block}.mlp_ln", f"{source}.final_layer_norm", (d,))


def _attention(name: str, source: str, d: int) -> Iterator[Slot]:
    yield Slot(f"{name}.key.weight", f"{source}.k_proj.weight", (d, d))
    yield from _module(f"{name}.value", f"{source}.v_proj", (d, d))
    yield from _module(f"{name}.query", f"{source}.q_proj", (d, d))
    yield from _module(f"{name}.out", f"{source}.out_proj", (d, d))
    yield from _module(f"{name}_ln", f"{source}_layer_norm", (d,))


def require_whisper(checkpoint: Checkpoint) -> None:
    found = checkpoint.config.get("model_type")
    if found != "whisper":
        kind = f"its model_type is {found!r}" if found else "it declares no model_type"
        raise WrongTarget(f"{checkpoint.label} is not a Whisper model: {kind}.")


def read_whisper(checkpoint: Checkpoint, tensors: Mapping[str, Tensor]) -> Whisper:
    require_whisper(checkpoint)
    config = _read_config(checkpoint)
    problems = Problems()
    # A bare WhisperModel is saved without the prefix.
    prefix = "model." if any(name.startswith("model.") for name in tensors) else ""
    unused = dict(tensors)
    output = unused.pop(OUTPUT, None)
    embedding = f"{prefix}decoder.embed_tokens.weight"
    if checkpoint.config.get("tie_word_embeddings") is False:
        if output is None and prefix:
            problems.add(f"{checkpoint.label} has no {OUTPUT}, though config.json unties it.")
    elif output is not None and embedding not in unused:
        # safetensors keeps one name of a tied pair, and it can be either.
        unused[embedding], output = output, None

    named = {}
    for slot in slots(config):
        if (tensor := unused.pop(prefix + slot.source, None)) is None:
            problems.add(
                f"{checkpoint.label} has no {prefix}{slot.source}, which its config.json calls "
                "for. Save the whole model again."
            )
        else:
            named[slot.name] = tensor
            _check(tensor, slot.shape, problems)
    if output is not None:
        _check(output, (config.vocab_size, config.d_model), problems)
    for name in sorted(unused):
        problems.add(
            f"{name} has no place in the Whisper model that config.json describes. Correct "
            "config.json, or remove the tensor if the model does not need it."
        )
    with problems.gathering():
        tokens, named_ids = _read_tokens(checkpoint, config.vocab_size)
    problems.raise_if_any()
    activation = str(checkpoint.config.get("activation_function") or "gelu")
    named_ids += _generation_ids(checkpoint)
    return Whisper(
        config, activation, named, tokens, output, tuple(named_ids), _front_end(checkpoint)
    )


def _front_end(checkpoint: Checkpoint) -> Mapping[str, Any]:
    nested = checkpoint.document("processor_config.json").get("feature_extractor")
    if isinstance(nested, dict):
        return nested
    return checkpoint.document("preprocessor_config.json")


def _generation_ids(checkpoint: Checkpoint) -> list[tuple[str, int]]:
    """What transformers prompts with, which tells even where the tokenizer lists no such token."""
    generation = checkpoint.document("generation_config.json")
    pairs = [("<|notimestamps|>", generation.get("no_timestamps_token_id"))]
    if isinstance(tasks := generation.get("task_to_id"), dict):
        pairs += [(f"<|{task}|>", id_) for task, id_ in tasks.items()]
    return [(token, id_) for token, id_ in pairs if type(id_) is int]


def _read_config(checkpoint: Checkpoint) -> WhisperConfig:
    problems = Problems()
    values = {}
    for field in fields(WhisperConfig):
        if (value := checkpoint.config.get(field.name)) is None:
            continue
        most = MOST_LAYERS if field.name.endswith("_layers") else LARGEST_SIZE
        if type(value) is not int or not 1 <= value <= most:
            problems.add(
                f"config.json of {checkpoint.label}: {field.name} is {value!r}, and must be a "
                f"whole number from 1 to {most:,}."
            )
        values[field.name] = value
    problems.raise_if_any()
    config = WhisperConfig(**values)
    for key in ("encoder_attention_heads", "decoder_attention_heads"):
        if config.d_model % getattr(config, key):
            problems.add(
                f"config.json of {checkpoint.label}: {key} ({getattr(config, key)}) must divide "
                f"d_model ({config.d_model})."
            )
    problems.raise_if_any()
    return config


def _check(tensor: Tensor, shape: tuple[int, ...], problems: Problems) -> None:
    if tensor.shape != shape:
        problems.add(
            f"{tensor.name} has shape {tensor.shape}, but config.json calls for {shape}. Use the "
            "config.json that was saved with these weights."
        )
    elif tensor.dtype not in FLOATS:
        problems.add(f"{tensor.name} is {tensor.dtype}. Convert from the floating-point weights.")


def _read_tokens(
    checkpoint: Checkpoint, rows: int
) -> tuple[tuple[bytes, ...], list[tuple[str, int]]]:
    """The text tokens by id, and every token with its id."""
    files = checkpoint.companions
    whole = read_json(files["tokenizer.json"]) if "tokenizer.json" in files else None
    ids: object
    if "vocab.json" in files:
        path = files["vocab.json"]
        ids = read_json(path)
    elif whole is not None:
        path = files["tokenizer.json"]
        ids = whole["model"].get("vocab") if isinstance(whole.get("model"), dict) else None
    else:
        raise WeightmillError(
            f"{checkpoint.label} has neither vocab.json nor tokenizer.json. Save the processor "
            "beside the weights, or copy either file from the model that it was tuned from."
        )
    if not isinstance(ids, dict) or not ids or any(type(id_) is not int for id_ in ids.values()):
        raise WeightmillError(f"{path} does not map tokens to ids. Save the tokenizer again.")

    claimed = list(ids.items())
    if "added_tokens.json" in files:
        claimed += read_json(files["added_tokens.json"]).items()
    if whole is not None and isinstance(added := whole.get("added_tokens"), list):
        claimed += [(one.get("content"), one.get("id")) for one in added if isinstance(one, dict)]
    for token, id_ in claimed:
        if isinstance(id_, int) and id_ >= rows:
            raise WeightmillError(
                f"The token {token!r} has id {id_}, but the embedding has {rows} rows. Call "
                "resize_token_embeddings before saving, or use the model's own tokenizer."
            )

    ordered = sorted(ids, key=ids.__getitem__)
    for place, token in enumerate(ordered):
        if ids[token] != place:
            raise WeightmillError(
                f"{path}: the token {token!r} has id {ids[token]} where {place} is due. Ids must "
                "count from 0, with no gap or repeat."
            )
    with well_formed(path):
        tokens = tuple(map(to_bytes, ordered))
    return tokens, [(str(token), id_) for token, id_ in claimed if isinstance(id_, int)]
