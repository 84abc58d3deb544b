"""Adapters of models whose classes name things otherwise than their checkpoints, held to PEFT."""

import json
import warnings

import pytest
import torch
import transformers
from checkpoint_forms import edit_json, weights_of, with_weights
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import build, settings_for

from weightmill.errors import WeightmillError
from weightmill.formats.inputs import Sources

TEXT = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
TEXT |= {"bos_token_id": 1, "eos_token_id": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "patch_size": 4}
VISION |= {"num_attention_heads": 2, "image_size": 8}
ROUTED = {"num_local_experts": 3, "num_experts_per_tok": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VISION |= {"out_hidden_size": 32, "deepstack_visual_indexes": [0]}
NESTED = {"text_config": TEXT, "vision_config": VISION}
BASES = {
    "llama": ("LlamaForCausalLM", TEXT),
    "tied": ("Qwen3ForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "gemma3": ("Gemma3ForConditionalGeneration", NESTED | {"mm_tokens_per_image": 4}),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        NESTED | {"vision_config": VISION | {"head_dim": 8}, "tie_word_embeddings": False},
    ),
    "smolvlm": ("SmolVLMForConditionalGeneration", NESTED | {"pad_token_id": 0}),
    "phi3": ("Phi3ForCausalLM", TEXT),
    "neox": ("GPTNeoXForCausalLM", TEXT),
    "bert": ("BertModel", TEXT),
    "masked": ("XLMRobertaForMaskedLM", TEXT),
    "modernbert": ("ModernBertForMaskedLM", TEXT | {"cls_token_id": 1, "sep_token_id": 2}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1},
    ),
    # Their down_proj is square.
    "gpt_oss": ("GptOssForCausalLM", TEXT | ROUTED | {"intermediate_size": 32}),
    "llama4": ("Llama4ForCausalLM", TEXT | ROUTED | {"intermediate_size": 32}),
    "mixtral": ("MixtralForCausalLM", TEXT | ROUTED | {"intermediate_size": 32}),
    "narrow gpt_oss": ("GptOssForCausalLM", TEXT | ROUTED | {"intermediate_size": 16}),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        {
            "text_config": TEXT | {"num_experts": 3, "moe_intermediate_size": 32},
            "vision_config": QWEN_VISION,
        },
    ),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")

    def base(kind):
        if not (root / kind).exists():
            torch.manual_seed(0)
            model = getattr(transformers, BASES[kind][0])
            fields = json.loads(json.dumps(BASES[kind][1]))
            model(model.config_class(**fields)).save_pretrained(root / kind)
        return root / kind

    return base


def train(base, folder, *, trained_as=None, rows=None, load=None, save=None, **lora):
    """Save an adapter whose every trainable value has moved, and return the PEFT model."""
    torch.manual_seed(1)
    name = trained_as or json.loads((base / "config.json").read_text())["architectures"][0]
    model = getattr(transformers, name).from_pretrained(base, **(load or {}))
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6} | lora))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder, **(save or {}))
    return model.eval()


def reloaded(tmp_path, **settings):
    """Our float32 merge, as transformers loads it with the class that its config names."""
    sources = Sources(settings_for(tmp_path, **settings))
    weights, config = sources.weights(sources.source), sources.source.config
    state = {name: torch.tensor(tensor.load()) for name, tensor in weights.items()}
    folder = with_weights(sources.source.folder, tmp_path / "ours", state)
    (folder / "config.json").write_text(json.dumps(config))
    kind = getattr(transformers, config["architectures"][0])
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-6, rtol=0)


LINEAR = {"target_modules": "all-linear"}
BOTH = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
BOTH["target_parameters"] = [f"experts.{name}" for name in BOTH["target_parameters"]]
DOWN = BOTH | {"target_parameters": ["experts.down_proj"]}
QUERY = {"target_modules": ["q_proj"]}
SCORING = {**LINEAR, "task_type": "SEQ_CLS", "load": {"num_labels": 1}}
WITH_ROWS = {"save": {"save_embedding_layers": True}}
CASES = {
    **{kind: (kind, LINEAR) for kind in ("gemma3", "mistral3", "smolvlm", "phi3", "t5")},
    "gemma3, resized": ("gemma3", QUERY | {"rows": 100} | WITH_ROWS),
    "mistral3, both ends": ("mistral3", {"target_modules": ["embed_tokens", "lm_head"]}),
    "smolvlm, saved connector": ("smolvlm", QUERY | {"modules_to_save": ["connector"]}),
    "neox": ("neox", {"target_modules": ["query_key_value", "embed_in", "lm_head"], "rows": 100}),
    "t5, resized": ("t5", {"target_modules": ["q"], "rows": 100} | WITH_ROWS),
    "t5, tokens": ("t5", {"target_modules": ["q"], "trainable_token_indices": [4]}),
    "bert": ("bert", {"target_modules": ["query", "word_embeddings"], "bias": "all"}),
    "bert, new head": ("bert", SCORING | {"trained_as": "BertForSequenceClassification"}),
    "masked, new head": (
        "masked",
        SCORING | {"trained_as": "XLMRobertaForSequenceClassification"},
    ),
    "modernbert, new head": (
        "modernbert",
        {"target_modules": ["Wqkv"], "modules_to_save": ["classifier"], "load": {"num_labels": 3}}
        | {"trained_as": "ModernBertForSequenceClassification"},
    ),
    "tied, new head": ("tied", SCORING | {"trained_as": "Qwen3ForSequenceClassification"}),
    "untied, new head": ("llama", SCORING | {"trained_as": "LlamaForSequenceClassification"}),
    **{
        f"{kind}, {name}": (kind, options)
        for kind in ("gpt_oss", "narrow gpt_oss", "llama4", "mixtral", "qwen3_vl_moe")
        for name, options in (("both", BOTH), ("down_proj", DOWN))
    },
    "gpt_oss, square gate_up_proj": (
        "narrow gpt_oss",
        BOTH | {"target_parameters": ["experts.gate_up_proj"]},
    ),
    "tokens": ("llama", QUERY | {"trainable_token_indices": [7, 3, 95]}),
    "tokens, tied": ("tied", QUERY | {"trainable_token_indices": [7, 3, 95]}),
    "tokens of each end": (
        "llama",
        QUERY | {"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [5]}},
    ),
    **{
        f"new tokens, {kind}": (kind, QUERY | {"trainable_token_indices": [97], "rows": 100})
        for kind in ("llama", "tied")
    },
    "new tokens alone": (
        "tied",
        QUERY
        | {"trainable_token_indices": [97, 2, 96], "rows": 98}
        | {"save": {"save_embedding_layers": False}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_equals_pefts_merge(case, bases, tmp_path):
    kind, options = CASES[case]
    model = train(bases(kind), tmp_path / "adapter", **options)
    assert_same(reloaded(tmp_path, source=tmp_path / "adapter"), model.merge_and_unload())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gemma3", {"modules_to_save": ["lm_head"]}),
        ("tied", {"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [5]}}),
        ("tied", {"trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [7, 3]}}),
    ],
)
def test_tied_ends_compute_what_was_trained(kind, options, bases, tmp_path):
    model, ids = train(bases(kind), tmp_path / "a", **QUERY, **options), torch.arange(12)[None]
    ours = reloaded(tmp_path, source=tmp_path / "a")
    torch.testing.assert_close(ours(ids).logits, model(ids).logits, atol=1e-5, rtol=0)


def test_a_head_that_is_called_tied_and_differs_stays_apart(bases, tmp_path):
    state = weights_of(bases("tied"))
    state["lm_head.weight"] = state["model.embed_tokens.weight"].flip(0)
    base = with_weights(bases("tied"), tmp_path / "base", state)
    model = train(base, tmp_path / "a", **QUERY, **WITH_ROWS)
    assert_same(reloaded(tmp_path, source=tmp_path / "a"), model.merge_and_unload())


def test_an_adapter_with_the_names_of_transformers_4(bases, tmp_path):
    model = train(bases("gemma3"), tmp_path / "a", **LINEAR)
    path = tmp_path / "a" / "adapter_model.safetensors"
    old = {
        name.replace("model.language_model.", "language_model.model.").replace(
            "model.vision_tower.", "vision_tower.vision_model."
        ): tensor
        for name, tensor in load_file(path).items()
    }
    assert not old.keys() & load_file(path).keys()
    save_file(old, path)
    assert_same(reloaded(tmp_path, source=tmp_path / "a"), model.merge_and_unload())


def test_experts_that_are_stored_in_out_and_trained_out_in(bases, tmp_path):
    state = {
        name: tensor.mT.contiguous() if ".experts." in name else tensor
        for name, tensor in weights_of(bases("qwen3_vl_moe")).items()
    }
    base = with_weights(bases("qwen3_vl_moe"), tmp_path / "base", state)
    model = train(base, tmp_path / "a", **BOTH)
    assert_same(reloaded(tmp_path, source=tmp_path / "a"), model.merge_and_unload())


def test_square_factors_of_an_old_peft_need_a_sibling(bases, tmp_path):
    for name, options in (("both", BOTH), ("down", DOWN)):
        model = train(bases("gpt_oss"), tmp_path / name, **options)
        edit_json(tmp_path / name / "adapter_config.json", lambda c: c.pop("peft_version"))
        if name == "both":
            assert_same(reloaded(tmp_path, source=tmp_path / name), model.merge_and_unload())
    with pytest.raises(WeightmillError, match=r"square and of a PEFT before 0\.22"):
        build(tmp_path, "bf16", source=tmp_path / "down")


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head"]}, {"target_modules": ["shared"]}]
)
def test_t5_cannot_be_untied(options, bases, tmp_path):
    train(bases("t5"), tmp_path / "a", **{"target_modules": ["q"]} | options)
    with pytest.raises(WeightmillError, match="one embedding for them all"):
        build(tmp_path, "bf16", source=tmp_path / "a")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", QUERY | {"trainable_token_indices": [96, 97, 98, 99]}),
        ("tied", QUERY | {"trainable_token_indices": [99]}),
    ],
)
def test_an_adapter_without_its_resized_embedding(kind, options, bases, tmp_path):
    train(bases(kind), tmp_path / "a", rows=100, save={"save_embedding_layers": False}, **options)
    with pytest.raises(WeightmillError, match="save_embedding_layers=True"):
        build(tmp_path, "bf16", source=tmp_path / "a")


def test_a_nested_fp8_base(bases, tmp_path):
    state, plain = {}, {}
    for name, tensor in weights_of(bases("mistral3")).items():
        if name.endswith("_proj.weight") and "language_model" in name:
            codes, scale = (tensor * 256).to(torch.float8_e4m3fn), torch.tensor(1 / 256)
            state |= {name: codes, f"{name}_scale_inv": scale}
            state[name.replace("weight", "activation_scale")] = scale.clone()
            plain[name] = codes.float() * scale
        else:
            state[name] = plain[name] = tensor
    base = with_weights(bases("mistral3"), tmp_path / "fp8", state)
    scheme = {"quant_method": "fp8", "weight_block_size": None}
    edit_json(base / "config.json", lambda c: c["text_config"].update(quantization_config=scheme))
    model = train(
        with_weights(bases("mistral3"), tmp_path / "plain", plain), tmp_path / "a", **LINEAR
    )
    output = build(tmp_path, "bf16", source=base, adapter=tmp_path / "a")
    ours = transformers.Mistral3ForConditionalGeneration.from_pretrained(output, dtype="float32")
    expected = model.merge_and_unload().state_dict()
    torch.testing.assert_close(ours.state_dict(), expected, atol=1e-6, rtol=2**-8)
