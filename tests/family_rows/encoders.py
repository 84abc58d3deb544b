"""Embedding models, rerankers, T5, the text of multimodal models, and Mistral's own layout."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from encoder_models import (
    TOWER,
    add_modules,
    consolidate,
    tiny_encoder,
    tiny_multimodal,
)
from gguf_files import fields_of
from support import ROOT, require

from family_rows import PROMPT, SIZES, Row, logits, saved_model
from weightmill.runtime import llama_cpp

TEXTS = (PROMPT, "the river turns the wheel", "In 1848 there were 365 mills.")
PAIRS = [("Who weighs the grain?", text) for text in TEXTS] + [("mill", "snow"), ("wheel", PROMPT)]
SCORING, MULTIMODAL = "AutoModelForSequenceClassification", "AutoModelForImageTextToText"


def loaded(row, source, **changes):
    import transformers

    options = {"attn_implementation": "eager", **changes}
    model = getattr(transformers, row.auto).from_pretrained(source, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return model.requires_grad_(False), partial(tokenizer, return_tensors="pt")


def encoder(row, folder, pooling=None):
    tiny_encoder(row.model_type, folder, auto=row.auto, spread=row.spread, **row.config)
    return pooled(folder, pooling) if pooling else folder


def pooled(folder, mode):
    return add_modules(folder, Pooling={"embedding_dimension": 256, "pooling_mode": mode})


def embeddings(row, source, path, **changes):
    model, encode = loaded(row, source, **changes)
    mode = json.loads((source / "1_Pooling/config.json").read_bytes())["pooling_mode"]
    states = [model.base_model(encode(text).input_ids).last_hidden_state[0] for text in TEXTS]
    theirs = [s.mean(0) if mode == "mean" else s[0 if mode == "cls" else -1] for s in states]
    return llama_cpp.embed(path, TEXTS), np.array(theirs)


def scores(row, source, path, **changes):
    """Without token types, which llama.cpp lacks."""
    model, encode = loaded(row, source, **changes)
    theirs = np.array([model(encode(*pair).input_ids).logits[0] for pair in PAIRS])
    return llama_cpp.rank(path, PAIRS), np.diff(theirs) if theirs.shape[1] == 2 else theirs


def qwen3_reranker(row, folder):
    """The test tokenizer has no token "yes", so the answers are named as CrossEncoder can."""
    saved_model(row, folder)
    (folder / "README.md").write_text("# Qwen3-Reranker tiny\n")
    if row.auto == SCORING:
        return folder
    return add_modules(folder, LogitScore={"true_token_id": 300, "false_token_id": 7})


def answers(row, source, path, **changes):
    model, encode = loaded(row, source, **changes)
    template, theirs = fields_of(path)["tokenizer.chat_template.rerank"], []
    for query, document in PAIRS:
        found = model(encode(template.format(query=query, document=document)).input_ids).logits[0]
        theirs.append(
            found.sigmoid()[0] if row.auto == SCORING else found[-1, [300, 7]].softmax(0)[0]
        )
    return llama_cpp.rank(path, PAIRS)[:, 0], np.array(theirs)


def decoded(row, source, path, **changes):
    model, encode = loaded(row, source, **changes)
    text, given = encode(PROMPT * 4).input_ids, encode(PROMPT).input_ids.roll(1)
    assert text.shape[1] > 128  # beyond the last bucket of distances
    library = Path(require(llama_cpp.EVALUATE)).resolve().parents[1] / "lib"
    ids, output = (json.dumps(each[0].tolist()) for each in (text, given)), path.with_suffix(".npy")
    command = [sys.executable, ROOT / "tests/t5_logits.py", library, path, *ids, output]
    subprocess.run(command, check=True, capture_output=True)
    return np.load(output), model(text, decoder_input_ids=given).logits[0].numpy()


def multimodal(row, folder):
    return tiny_multimodal(row.model_type, folder, spread=row.spread, **row.config)


def consolidated(row, folder, kind="mistral", **params):
    twin = saved_model(Row(kind, row.config), folder.with_name("twin"))
    return consolidate(twin, folder, **params)


def twins_logits(row, source, path):
    return logits(row, source.with_name("twin"), path)


ENCODER = {key: SIZES[key] for key in SIZES.keys() - {"num_key_value_heads", "pad_token_id"}}
MODERN = {
    **ENCODER,
    "num_hidden_layers": 3,
    "global_attn_every_n_layers": 2,
    "local_attention": 8,
    "pad_token_id": 1,
    "cls_token_id": 0,
    "sep_token_id": 2,
}
QWEN3 = {**SIZES, "head_dim": 64, "max_position_embeddings": 1024}
T5 = {
    "d_model": 256,
    "d_ff": 256,
    "d_kv": 32,
    "num_heads": 8,
    "num_layers": 2,
    "decoder_start_token_id": 0,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "mscale": 1.0, "mscale_all_dim": 1.0}
GROWTH = {**YARN, "original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3}
MINISTRAL = {**SIZES, "head_dim": 64, "rope_parameters": GROWTH}
MISTRAL = {**SIZES, "sliding_window": None}
PIXTRAL = {**TOWER, "model_type": "pixtral", "head_dim": 32}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 256,
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}
SECTIONS = {"rope_type": "default", "mrope_section": [12, 10, 10], "mrope_interleaved": True}
GEMMA = {**SIZES, "head_dim": 64, "sliding_window": 16}
GEMMA["layer_types"] = ["sliding_attention", "full_attention"]

embedding = partial(Row, auto="AutoModel", results=embeddings, tolerance=1e-2)
reranking = partial(Row, auto=SCORING, make=encoder, results=scores, tolerance=2e-2)
# tests/t5_logits.py calls the library with the structures of build 9222.
seq2seq = partial(
    Row, "t5", auto="AutoModelForSeq2SeqLM", make=encoder, results=decoded, judges=("9222",)
)
nested = partial(Row, auto=MULTIMODAL, make=multimodal)
mean, first = partial(encoder, pooling="mean"), partial(encoder, pooling="cls")
HEAD = {"target_modules": "all-linear", "task_type": "SEQ_CLS"}


def last(row, folder):
    return pooled(saved_model(row, folder), "lasttoken")


ROWS = {
    "bert": embedding("bert", ENCODER, make=mean),
    "bert reranker": reranking(
        "bert", {**ENCODER, "num_labels": 1}, lora=HEAD, settings={"accept": "token_types"}
    ),
    "roberta reranker": reranking(
        "roberta", {**ENCODER, "num_labels": 2, "type_vocab_size": 1}, lora=HEAD
    ),
    "xlm-roberta": embedding("xlm-roberta", ENCODER, make=first, shows=({"pad_token_id": 0},)),
    "xlm-roberta reranker": reranking("xlm-roberta", {**ENCODER, "num_labels": 3}, variant=True),
    "roberta with its pretraining head": embedding(
        "roberta", ENCODER, auto="AutoModelForMaskedLM", make=mean, variant=True
    ),
    "modernbert": embedding("modernbert", MODERN, make=mean, shows=({"local_attention": 10},)),
    "modernbert reranker": reranking(
        "modernbert", {**MODERN, "num_labels": 2, "classifier_pooling": "mean"}, variant=True
    ),
    "qwen3 embedding, untied and headless": embedding("qwen3", QWEN3, make=last, tolerance=1e-3),
    "mistral embedding": embedding("mistral", MISTRAL, make=last, tolerance=1e-3, variant=True),
    "qwen3 reranker": Row("qwen3", QWEN3, make=qwen3_reranker, results=answers),
    "qwen3 reranker with a score": Row(
        "qwen3",
        {**QWEN3, "num_labels": 1, "tie_word_embeddings": True},
        auto=SCORING,
        make=qwen3_reranker,
        results=answers,
        variant=True,
    ),
    "t5": seq2seq(T5, spread=0.04, tolerance=2e-2, shows=({"scale_decoder_outputs": False},)),
    "t5 gated, with a shallow decoder": seq2seq(
        {**T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        | {"num_decoder_layers": 1},
        spread=0.04,
        tolerance=2e-2,
        variant=True,
    ),
    "gemma3 nested": nested(
        "gemma3",
        {"text_config": GEMMA, "vision_config": TOWER, "mm_tokens_per_image": 4},
        tolerance=1e-2,
    ),
    "mistral3": nested(
        "mistral3",
        {"text_config": MISTRAL, "vision_config": PIXTRAL, "tie_word_embeddings": False},
    ),
    "mistral3 around ministral3": nested(
        "mistral3",
        {"text_config": {**MINISTRAL, "model_type": "ministral3"}, "vision_config": PIXTRAL},
        variant=True,
    ),
    "ministral3": Row(
        "ministral3", MINISTRAL, shows=({"rope_parameters": GROWTH | {"llama_4_scaling_beta": 0}},)
    ),
    "qwen3_vl": nested(
        "qwen3_vl",
        {
            "text_config": {**QWEN3, "rope_parameters": {**SECTIONS, "rope_theta": 5e6}},
            "vision_config": QWEN_TOWER,
        },
    ),
    "qwen3_vl_text with fast last pairs": Row(
        "qwen3_vl_text",
        {**QWEN3, "rope_parameters": {**SECTIONS, "rope_theta": 100.0}},
        auto="AutoModel",
        make=last,
        results=embeddings,
        variant=True,
    ),
    "smolvlm": nested("smolvlm", {"text_config": SIZES, "vision_config": TOWER}),
    "idefics3": nested("idefics3", {"text_config": SIZES, "vision_config": TOWER}, variant=True),
    "mistral_consolidated": Row(
        "mistral_consolidated", MISTRAL, make=consolidated, results=twins_logits
    ),
}
