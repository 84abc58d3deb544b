"""Verifying in tests, and copies of a checkpoint with a fault planted in them."""

import json
import shutil

import gguf
from models import tiny_model
from safetensors.torch import load_file, save_file
from support import build, settings_for
from tokenizers import Tokenizer

from weightmill.formats.inputs import Sources
from weightmill.losses import accepting
from weightmill.targets import verified_with
from weightmill.verification.checks import run
from weightmill.verification.source import Rederived
from weightmill.verification.verify import plan_for, verify


def judge(folder, target, **settings):
    """The verification of what now stands at `<folder>/output/<target>`."""
    resolved = settings_for(folder, **settings)
    document = verify(target, folder / "output" / target, Sources(resolved), resolved)
    return json.loads(json.dumps(document, allow_nan=False))


def verified(folder, target, built_from=None, **settings):
    """Build and verify. With `built_from`, the output is made of that and held to `source`."""
    for name in verified_with(target):
        build(folder, name, **(settings | ({"source": built_from} if built_from else {})))
    return judge(folder, target, **settings)


def checked(folder, target, name, path=None, **settings):
    """One check alone, of `path` or of what now stands at `<folder>/output/<target>`."""
    resolved = settings_for(folder, **settings)
    with accepting(resolved.accept):
        plan = plan_for(target, path or folder / "output" / target, Rederived(resolved), resolved)
        return run(name, plan[name])


def check(document, name):
    (found,) = (each for each in document["checks"] if each["name"] == name)
    return found


def statuses(document):
    return {each["name"]: each["status"] for each in document["checks"]}


def failed(document):
    names = {name for name, status in statuses(document).items() if status == "failed"}
    assert document["passed"] is (not names)
    return names


def edited(source, folder, tensors=None, **json_files):
    """A copy whose tensors and JSON files, such as `config=`, functions have changed in place."""
    shutil.copytree(source, folder)
    if tensors:
        edit_shard(folder / "model.safetensors", tensors)
    for stem, change in json_files.items():
        edit_json(folder / f"{stem}.json", change)
    return folder


def edit_shard(path, change):
    held = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(held)
    path.unlink()
    save_file({name: tensor.contiguous() for name, tensor in held.items()}, path)


def edit_json(path, change):
    content = json.loads(path.read_bytes())
    change(content)
    path.unlink()
    path.write_text(json.dumps(content))


def edit_bytes(path, change):
    content = bytearray(path.read_bytes())
    change(content)
    path.unlink()
    path.write_bytes(content)


def in_fp8(source, folder, block=(32, 48)):
    """The checkpoint with its projections in block FP8. The default blocks are ragged."""
    import torch

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight") or "experts" in name]:
            weight = tensors[name]
            rows, cols = (-(-size // side) for size, side in zip(weight.shape, block, strict=True))
            scales = weight.abs().max() / 400 * (1 + torch.arange(rows * cols).view(rows, cols))
            spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            codes = weight / spread[: weight.shape[0], : weight.shape[1]]
            tensors[name], tensors[f"{name}_scale_inv"] = codes.to(torch.float8_e4m3fn), scales

    scheme = {"quant_method": "fp8", "weight_block_size": list(block)}
    return edited(source, folder, quantise, config=lambda c: c.update(quantization_config=scheme))


TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{{ message.content }}<|done|>\n{% endfor %}{{ eos_token }}<|turn|>assistant\n"
)
CHAT_TOKENS = ("<|begin|>", "<|turn|>", "<|done|>", "<|pad|>", "<|call_tool|>")


def chat_model(folder, family="llama", **config):
    """A small model with all that a chat model declares. Its added tokens start at id 320."""
    tiny_model(family, folder, vocab_size=328, bos_token_id=320, num_hidden_layers=1, **config)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(CHAT_TOKENS))
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<|begin|>", "pad_token": "<|pad|>", "unk_token": "<|endoftext|>"}
    edit_json(folder / "tokenizer_config.json", lambda options: options.update(names))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    sampling = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    generation = {"eos_token_id": [0, 322, 324], "do_sample": True, "min_p": 0.02, **sampling}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def seeing_model(folder):
    from encoder_models import TOWER, tiny_multimodal
    from family_rows import SIZES

    text = {**SIZES, "hidden_size": 64, "head_dim": 16, "vocab_size": 320}
    tiny_multimodal("smolvlm", folder, text_config=text, scale_factor=4, vision_config=TOWER)
    images = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return folder


def static_checks(folder, target, path, **settings):
    """A function that tells whether `path` now fails a check that needs no runtime."""
    resolved = settings_for(folder, **settings)
    sources = Rederived(resolved)

    @accepting(resolved.accept)
    def failing():
        plan = plan_for(target, path, sources, resolved)
        quick = [n for n in ("indexes", "configuration", "vocabulary", "tensors") if n in plan]
        return any(run(name, plan[name]).status == "failed" for name in quick)

    return failing


def rewrite_gguf(original, path, **changes):
    """A copy with other values for these fields, written by the gguf package. None drops one."""
    reader = gguf.GGUFReader(original)
    writer = gguf.GGUFWriter(path, "")
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    for key in {**fields, **changes}:
        value = changes[key] if key in changes else fields[key].contents()
        if value is not None and key in fields:
            writer.add_key_value(key, value, *fields[key].types)
        elif value is not None:
            kind = gguf.GGUFValueType
            writer.add_key_value(
                key, value, kind.UINT32 if type(value) is int else kind.get_type(value)
            )
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
