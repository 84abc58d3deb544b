"""Small encoders, rerankers and multimodal models, with the files that travel with them."""

import json
import string

from models import TEXT, TOKENS, add_tokenizer, randomise, tiny_model

TOWER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 4,
}


def put_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def change_json(path, **changes):
    put_json(path, json.loads(path.read_bytes()) | changes)


def add_modules(folder, **modules):
    """sentence-transformers' files, from each module's config by its kind."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules.items(), 1):
        entries.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        put_json(folder / f"{number}_{kind}/config.json", config)
    listed = [{"idx": n, "name": str(n), **entry} for n, entry in enumerate(entries)]
    put_json(folder / "modules.json", listed)
    return folder


def add_own_tokenizer(folder, model_type):
    """The kind of tokenizer that the family has, saved by transformers' class."""
    import transformers as tf

    words = sorted(set(TEXT.lower().translate(str.maketrans("", "", string.punctuation)).split()))
    letters = string.ascii_lowercase + string.digits
    pieces = [(f"▁{word}", -5.0) for word in words if word.isascii()]
    pieces += [(letter, -9.0) for letter in "▁" + string.ascii_letters + string.digits + ".,;'?"]
    if model_type == "bert":
        tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *".,;'?", *words]
        tokens = dict.fromkeys([*tokens, *(f"##{letter}" for letter in letters)])
        tokenizer = tf.BertTokenizer(vocab={token: n for n, token in enumerate(tokens)})
    elif model_type == "xlm-roberta":
        specials = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
        tokenizer = tf.XLMRobertaTokenizer(vocab=[*specials, *pieces, ("<mask>", 0.0)])
    elif model_type == "t5":
        specials = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
        tokenizer = tf.T5Tokenizer(vocab=[*specials, *pieces], extra_ids=0)
    else:
        trained = json.loads((add_tokenizer(folder) / "tokenizer.json").read_bytes())["model"]
        merges = [tuple(pair) for pair in trained["merges"][:-8]]
        kept = sorted(trained["vocab"], key=trained["vocab"].get)[1:-8]
        tokens = ["<s>", "<pad>", "</s>", "<unk>", *kept, "<mask>"]
        tokenizer = tf.RobertaTokenizer({token: n for n, token in enumerate(tokens)}, merges)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)
    return folder


def tiny_encoder(model_type, folder, *, auto="AutoModel", spread=0.06, **config):
    ends = {"bert": (None, None), "t5": (None, 1)}.get(model_type, (0, 2))
    config = dict(zip(("bos_token_id", "eos_token_id"), ends, strict=True)) | config
    tiny_model(model_type, folder, spread=spread, auto=auto, **config)
    return add_own_tokenizer(folder, model_type)


def tiny_multimodal(model_type, folder, *, spread=0.06, **config):
    import copy

    import transformers as tf

    text = {"vocab_size": TOKENS, "bos_token_id": 0, "eos_token_id": 0, **config["text_config"]}
    settings = tf.AutoConfig.for_model(model_type, **copy.deepcopy(config | {"text_config": text}))
    model = tf.AutoModelForImageTextToText.from_config(settings)
    randomise(model, spread=spread)
    model.save_pretrained(folder)
    return add_tokenizer(folder, "qwen" if model_type.startswith("qwen") else "gpt2")


def consolidate(source, folder, **params):
    """A Mistral checkpoint in Mistral's own layout, by the rules of transformers' converter."""
    from safetensors.torch import load_file, save_file

    config = json.loads((source / "config.json").read_bytes())
    words = {
        "model.embed_tokens": "tok_embeddings",
        "lm_head": "output",
        "model.": "",
        "input_layernorm": "attention_norm",
        "post_attention_layernorm": "ffn_norm",
        "block_sparse_moe": "feed_forward",
        **{f"self_attn.{role}_proj": f"attention.w{role}" for role in "qkvo"},
        **{f"mlp.{n}_proj": f"feed_forward.w{i}" for i, n in enumerate(("gate", "down", "up"), 1)},
    }
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    weights = {}
    for name, value in load_file(source / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            value = value.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        for old, new in words.items():
            name = name.replace(old, new)
        weights[name] = value.contiguous()
    sizes = {
        "dim": config["hidden_size"],
        "n_layers": config["num_hidden_layers"],
        "head_dim": head_dim,
        "hidden_dim": config["intermediate_size"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "norm_eps": config["rms_norm_eps"],
        "vocab_size": config["vocab_size"],
        "rope_theta": config["rope_parameters"]["rope_theta"],
        "max_position_embeddings": config["max_position_embeddings"],
    }
    put_json(folder / "params.json", sizes | params)
    save_file(weights, folder / "consolidated.safetensors")
    return add_tokenizer(folder)
