"""Embedding models and rerankers: how they are known, what is refused, and the real ones."""

import json
import shutil

import numpy as np
import pytest
from encoder_models import add_modules, change_json, consolidate, put_json, tiny_encoder
from gguf_files import fields_of, tensors_of, write_gguf
from models import tiny_model
from planting import edited
from support import build, require

from weightmill.comparison.changes import compare
from weightmill.errors import WeightmillError, WrongTarget
from weightmill.runtime import llama_cpp

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL["num_attention_heads"] = 2
MODERN = {**SMALL, "pad_token_id": 1, "cls_token_id": 0, "sep_token_id": 2}
T5 = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 1}
MEAN, CLS, LAST, RANK = 1, 2, 3, 4
TEXTS = ("The miller weighs the grain.", "Wie spät ist es, bitte?", "Le moulin a 3 roues")
QUERY = "How many people live in Berlin?"
DOCUMENTS = (
    "Berlin had a population of 3,520,031 registered inhabitants.",
    "Berlin is well known for its museums.",
    "The miller weighs the grain before he grinds it.",
)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("tasks")
    tiny_encoder("bert", root / "bert", **SMALL)
    tiny_encoder("modernbert", root / "modernbert", **MODERN)
    tiny_encoder("t5", root / "t5", auto="AutoModelForSeq2SeqLM", **T5)
    qwen3 = tiny_model("qwen3", root / "qwen3", vocab_size=322)
    tokenizer = json.loads((qwen3 / "tokenizer.json").read_bytes())
    tokenizer["model"]["vocab"] |= {"yes": 321, "no": 320}
    put_json(qwen3 / "tokenizer.json", tokenizer)
    return root


@pytest.fixture
def copy(made, tmp_path):
    return lambda kind, name="source": shutil.copytree(made / kind, tmp_path / name)


def pooling_of(source, **settings):
    fields = fields_of(write_gguf(source, **settings))
    return fields.get(f"{fields['general.architecture']}.pooling_type")


@pytest.mark.parametrize(
    ("config", "pooling"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, CLS),
        ({"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}, MEAN),
        ({"pooling_mode_lasttoken": True}, LAST),
        ({"pooling_mode": ["cls"]}, CLS),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, MEAN),
    ],
)
def test_pooling_in_each_spelling(copy, config, pooling):
    assert pooling_of(add_modules(copy("bert"), Pooling=config, Normalize={})) == pooling


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"Pooling": {"pooling_mode": "max"}}, 'pools by "max"'),
        ({"Pooling": {"pooling_mode": "mean_sqrt_len_tokens"}}, "pools by"),
        ({"Pooling": {"pooling_mode_cls_token": 1, "pooling_mode_mean_tokens": 1}}, "cls.*mean"),
        ({"Pooling": {}, "Dense": {}}, "a Dense module"),
        ({"SpladePooling": {}}, "a SpladePooling module"),
    ],
)
def test_what_llama_cpp_cannot_apply_is_refused(copy, modules, message):
    with pytest.raises(WrongTarget, match=message):
        write_gguf(add_modules(copy("bert"), **modules))


def test_what_the_caller_must_do_is_named(copy, capsys):
    source = copy("bert")
    assert pooling_of(source) == MEAN
    assert "pooling is mean" in capsys.readouterr().err
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    for pooling, whole, cause in (
        ({"include_prompt": False}, {}, "leaves a prompt's tokens out"),
        ({}, prompts, 'the prompt "query: "'),
        ({}, {"truncate_dim": 8}, "the first 8 values"),
    ):
        other = add_modules(copy("bert", cause[:9]), Pooling=pooling)
        put_json(other / "config_sentence_transformers.json", whole)
        with pytest.raises(WeightmillError, match=f"{cause}.*accept=pooling"):
            write_gguf(other)
        assert pooling_of(other, accept="pooling") == MEAN


@pytest.mark.parametrize(
    ("labels", "relevant"), [(("irrelevant", "relevant"), 1), (("relevant", "not_relevant"), 0)]
)
def test_two_labels_rank_by_the_probability_of_the_relevant_one(tmp_path, labels, relevant):
    import transformers

    require(llama_cpp.EMBED)
    options = {"auto": "AutoModelForSequenceClassification", "id2label": dict(enumerate(labels))}
    source = tiny_encoder("roberta", tmp_path / "source", spread=0.3, **options, **SMALL)
    model = getattr(transformers, options["auto"]).from_pretrained(source).requires_grad_(False)
    encode, pairs = transformers.AutoTokenizer.from_pretrained(source), [(QUERY, d) for d in TEXTS]
    logits = [model(encode(*pair, return_tensors="pt").input_ids).logits[0] for pair in pairs]
    ours = 1 / (1 + np.exp(-llama_cpp.rank(write_gguf(source), pairs)[:, 0]))
    np.testing.assert_allclose(ours, [each.softmax(0)[relevant] for each in logits], atol=3e-3)


def test_a_reranker_with_token_types_is_refused(tmp_path):
    options = {"auto": "AutoModelForSequenceClassification", "num_labels": 1}
    with pytest.raises(WeightmillError, match=r"token types.*accept=token_types"):
        write_gguf(tiny_encoder("bert", tmp_path / "source", **options, **SMALL))


@pytest.mark.parametrize(
    ("card", "pooling"),
    [
        ("# Qwen3-Reranker-0.6B\n", RANK),
        ("---\nbase_model:\n- Qwen/Qwen3-Reranker-4B\n---\n# Mine", RANK),
        ("# Qwen3-0.6B\nSee also [Qwen3-Reranker](https://example.org).", None),
    ],
)
def test_a_qwen3_reranker_is_known_by_its_card(copy, card, pooling):
    source = copy("qwen3")
    (source / "README.md").write_text(card)
    assert pooling_of(source) == pooling
    assert pooling_of(source, task="generate") is None


def test_the_task_setting_makes_a_reranker_of_the_rows_yes_and_no(copy, capsys):
    source = copy("qwen3", "my-reranker")
    head = tensors_of(write_gguf(source, "plain.gguf"))["output.weight"].data
    assert "set task=rerank" in capsys.readouterr().err
    found = tensors_of(write_gguf(source, task="rerank"))
    assert np.array_equal(found["cls.output.weight"].data, head[[321, 320]])
    assert "Nothing marks" in capsys.readouterr().err
    assert pooling_of(source, task="embed") == LAST


def test_an_embedding_model_is_no_language_model_in_another_format(copy, tmp_path):
    source = add_modules(copy("qwen3"), Pooling={"pooling_mode": "lasttoken"})
    with pytest.raises(WrongTarget, match=r"(?s)task=generate.*can give: model\.gguf"):
        build(tmp_path, "model.pap", source=source)


def test_diff_takes_the_task_from_the_output(copy, tmp_path):
    source = copy("qwen3")
    outputs = [write_gguf(source, "rank.gguf", task="rerank"), write_gguf(source)]
    outputs.append(build(tmp_path, "model.pap", source=source, dtype="f32"))
    for card in ("# Qwen3", "# Qwen3-Reranker"):
        (source / "README.md").write_text(card)
        assert all(compare(str(source), str(output), tmp_path)["same"] for output in outputs)


@pytest.mark.parametrize(
    ("kind", "changes", "settings", "message"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, {}, "must be absolute"),
        ("bert", {"is_decoder": True}, {}, "is_decoder is true"),
        ("bert", {"hidden_act": "relu"}, {}, "the activation relu"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, {}, "label tokens"),
        ("bert", {}, {"task": "rerank"}, "no classifier.weight"),
        ("bert", {}, {"task": "generate"}, "embed, rerank"),
        ("modernbert", {"norm_bias": True}, {}, "norm_bias"),
        ("modernbert", {"layer_types": ["sliding_attention"] * 2}, {}, "layer_types"),
        ("modernbert", {}, {"task": "rerank"}, "classifier_pooling cls"),
        ("t5", {"relative_attention_max_distance": 64}, {}, "max_distance"),
        ("t5", {"dense_act_fn": "silu"}, {}, '"silu" without a gate'),
        ("t5", {"num_decoder_layers": 2}, {}, "more layers in the decoder"),
    ],
)
def test_a_refusal_names_its_cause(copy, kind, changes, settings, message):
    change_json((source := copy(kind)) / "config.json", **changes)
    with pytest.raises(WeightmillError, match=message):
        write_gguf(source, **settings)


@pytest.mark.parametrize(("local", "expected"), [(500.0, 500), (None, 9000)])
def test_modernbert_as_transformers_4_saved_it(copy, local, expected):
    old = {"global_rope_theta": 9000.0, "local_rope_theta": local, "global_attn_every_n_layers": 2}
    source = copy("modernbert")
    change_json(source / "config.json", rope_parameters=None, layer_types=None, **old)
    fields = fields_of(write_gguf(source))
    keys = ("rope.freq_base", "rope.freq_base_swa", "attention.sliding_window_pattern")
    assert [fields[f"modern-bert.{key}"] for key in keys] == [9000, expected, 2]


def test_the_folders_that_sentence_transformers_saves(made, tmp_path, capsys):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    require(llama_cpp.EMBED)
    embedder = SentenceTransformer(str(made / "bert"), device="cpu")
    embedder.save(str(tmp_path / "embedder"))
    ours = llama_cpp.embed(write_gguf(tmp_path / "embedder"), DOCUMENTS)
    np.testing.assert_allclose(ours, embedder.encode(DOCUMENTS), atol=1e-2)

    scoring = {"auto": "AutoModelForSequenceClassification", "num_labels": 1, "spread": 0.2}
    source = tiny_encoder("xlm-roberta", tmp_path / "source", **scoring, **SMALL)
    reranker, pairs = CrossEncoder(str(source), device="cpu"), [(QUERY, d) for d in DOCUMENTS]
    reranker.save(str(tmp_path / "reranker"))
    logits = llama_cpp.rank(write_gguf(tmp_path / "reranker"), pairs)[:, 0]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), reranker.predict(pairs), atol=1e-3)
    said = capsys.readouterr().err
    assert "does not know" not in said and "no modules.json" not in said


def test_old_norm_names_and_a_shorter_context(made, tmp_path):
    def as_in_tensorflow(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace("weight", "gamma").replace("bias", "beta")] = tensors.pop(name)

    old = write_gguf(edited(made / "bert", tmp_path / "old", as_in_tensorflow), context_length=64)
    assert old.read_bytes() == write_gguf(made / "bert", context_length=64).read_bytes()
    assert tensors_of(old)["position_embd.weight"].data.shape == (64, 32)


YARN = {"original_max_position_embeddings": 32, "factor": 8}
LAYOUTS = {
    "mixtral": ("mixtral", {}, {"moe": {"num_experts": 4, "num_experts_per_tok": 2}}),
    "ministral3": (
        "ministral3",
        {**SMALL, "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 256}
        | {
            "rope_parameters": YARN
            | {"rope_type": "yarn", "rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}
            | {"llama_4_scaling_beta": 0.1},
            "tie_word_embeddings": True,
            "pad_token_id": None,
        },
        {
            "yarn": {**YARN, "apply_scale": False, "beta": 32, "alpha": 1},
            "llama_4_scaling": {"original_max_position_embeddings": 32, "beta": 0.1},
            "tied_embeddings": True,
        },
    ),
    "a window in every other layer": (
        "mistral",
        {"sliding_window": 2048, "max_position_embeddings": 4096},
        {"sliding_window": [None, 2048]},
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_mistrals_layout_gives_what_transformers_layout_gives(tmp_path, name):
    kind, config, params = LAYOUTS[name]
    twin = tiny_model(kind, tmp_path / "twin", **config)
    own = consolidate(twin, tmp_path / "own", **params)
    ours, theirs = write_gguf(own, "own.gguf"), write_gguf(twin)
    assert ours.read_bytes() == theirs.read_bytes()
    change_json(own / "params.json", dim="64")
    with pytest.raises(WeightmillError, match=r"params\.json of .*dim is"):
        write_gguf(own)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("mixtral", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("ministral3", {"modules_to_save": ["lm_head", "k_proj"]}),
    ],
)
def test_pefts_adapter_merges_into_mistrals_layout(tmp_path, name, lora):
    import peft
    import transformers

    kind, config, params = LAYOUTS[name]
    twin, adapter = tiny_model(kind, tmp_path / "twin", **config), tmp_path / "adapter"
    model = transformers.AutoModelForCausalLM.from_pretrained(twin)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], **lora))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(adapter)
    own = consolidate(twin, tmp_path / "own", **params)
    ours, theirs = (write_gguf(s, f"{s.name}.gguf", adapter=adapter) for s in (own, twin))
    assert ours.read_bytes() == theirs.read_bytes() != write_gguf(twin).read_bytes()
    folders = [
        build(tmp_path / f"of-{s.name}", "bf16", source=s, adapter=adapter) for s in (own, twin)
    ]
    assert len({write_gguf(folder).read_bytes() for folder in folders}) == 1


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_a_real_model_embeds_as_in_transformers(tmp_path, name, capfd):
    from transformers import AutoModel, AutoTokenizer

    require(llama_cpp.EMBED)
    ours = llama_cpp.embed(build(tmp_path, "model.gguf", source=name), TEXTS)
    assert "does not know" not in capfd.readouterr().err
    model = AutoModel.from_pretrained(name).requires_grad_(False)
    encode = AutoTokenizer.from_pretrained(name)
    for vector, text in zip(ours, TEXTS, strict=True):
        theirs = model(**encode(text, return_tensors="pt")).last_hidden_state[0].mean(0).numpy()
        assert vector @ theirs / np.linalg.norm(vector) / np.linalg.norm(theirs) > 0.9995


@pytest.mark.parametrize("damaged", [b"3.0 3.0 4.0\n", b"3.0 4.04.0\n", b"3.0 4."])
def test_a_vector_that_llama_cpps_exit_damaged_is_asked_for_again(monkeypatch, damaged):
    rest = b"5.0 6.0\n7.0 8.0\n"
    answers = [b"", b"1.0 2.0\n" * 3 + damaged, b"3.0 4.0\n" + rest]
    monkeypatch.setattr(llama_cpp, "_run", lambda *_: answers.pop(0))
    vectors = llama_cpp.embed(None, "abcde")
    assert vectors.tolist() == [[1, 2], [1, 2], [1, 2], [3, 4], [5, 6]]


@pytest.mark.hub
def test_more_vectors_than_llama_cpp_logs_before_it_exits(tmp_path):
    require(llama_cpp.EMBED)
    path = build(tmp_path, "model.gguf", source="sentence-transformers/all-MiniLM-L6-v2")
    vectors = llama_cpp.embed(path, TEXTS * 80)
    np.testing.assert_allclose(vectors, np.tile(llama_cpp.embed(path, TEXTS), (80, 1)), atol=0.01)


@pytest.mark.hub
def test_a_real_reranker_keeps_the_order(tmp_path, capfd):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    require(llama_cpp.EMBED)
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    path = build(tmp_path, "model.gguf", source=name, dtype="f32", accept="token_types")
    assert "token types" in capfd.readouterr().err
    ours = llama_cpp.rank(path, [(QUERY, document) for document in DOCUMENTS])[:, 0]
    model = AutoModelForSequenceClassification.from_pretrained(name).requires_grad_(False)
    encode = AutoTokenizer.from_pretrained(name)
    pairs = encode([QUERY] * 3, list(DOCUMENTS), padding=True, return_tensors="pt")
    typed = model(**pairs).logits[:, 0].numpy()
    assert ours.argsort().tolist() == typed.argsort().tolist()
    untyped = model(pairs.input_ids, pairs.attention_mask).logits[:, 0].numpy()
    np.testing.assert_allclose(ours, untyped, atol=1e-2)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_real_t5_translates(tmp_path, name, capfd):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    require(llama_cpp.COMPLETE)
    text = "translate English to German: The house is wonderful."
    ours = llama_cpp.complete(build(tmp_path, "model.gguf", source=name), text, 20)
    assert "does not know" not in capfd.readouterr().err
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForSeq2SeqLM.from_pretrained(name),
    )
    theirs = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=20)[0].tolist()
    assert ours == theirs[:-1]
    assert tokenizer.decode(ours[1:]).startswith("Das Haus ist")
