"""A projector's vectors for a picture or a sound, from llama.cpp's own libmtmd.

Its programs print only a few of the values, so a child process calls the library. Run as a script,
this file is that process.
"""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightmill.dtypes import Array

PROGRAM = "llama-mtmd-cli"
TOO_NEW = "unknown projector type"
_TIMEOUT_SECONDS = 3600
_MOST_TOKENS = 4096


def library() -> Path | None:
    """The one that belongs to the program on PATH."""
    if program := shutil.which(PROGRAM):
        folder = Path(program).resolve().parent
        places = (folder, folder.parent / "lib", folder.parent / "lib64")
        paths = (place / f"libmtmd.{end}" for place in places for end in ("so", "dylib"))
        return next(filter(Path.exists, paths), None)
    return None


def embed(found: Path, projector: Path, media: "Array", width: int, threads: int = 1) -> "Array":
    """(tokens, width), for bytes (height, width, 3) or for float32 samples of sound.

    The limits on a picture's tokens are lifted. Of one that is cut into tiles, this gives the last
    piece, which shows it whole.
    """
    import numpy as np

    from weightmill.errors import WeightmillError

    with TemporaryDirectory(prefix="weightmill-") as name:
        folder = Path(name)
        _write_text_model(folder / "text.gguf", width)
        media.tofile(folder / "media")
        arguments = [found, projector.absolute(), folder, width, threads, *media.shape[:2]]
        try:
            done = subprocess.run(
                [sys.executable, "-P", __file__, *map(str, arguments)],
                capture_output=True,
                env=os.environ | {"GGML_NO_BACKTRACE": "1"},
                timeout=_TIMEOUT_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise WeightmillError(f"libmtmd took over an hour with {projector}.") from None
        if done.returncode != 0:
            lines = done.stderr.decode(errors="replace").strip().splitlines()
            causes = [line for line in lines if "error" in line or "failed" in line] or lines[-1:]
            raise WeightmillError(f"libmtmd cannot run {projector}: {' '.join(causes):.400}")
        return np.fromfile(folder / "vectors", np.float32).reshape(-1, width)


def _write_text_model(path: Path, width: int) -> None:
    """The library needs a text model, and reads only its width and its tokens."""
    import numpy as np
    from gguf import GGUFWriter, TokenType

    writer, inner = GGUFWriter(path, "llama"), 32
    writer.add_block_count(1)
    writer.add_context_length(inner)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(1)
    writer.add_key_length(inner)
    writer.add_value_length(inner)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL] * 3 + [TokenType.BYTE] * 256)
    shapes = {
        "token_embd": (len(tokens), width),
        **dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (width,)),
        **{f"blk.0.{name}": (inner, width) for name in ("attn_q", "attn_k", "attn_v")},
        **{f"blk.0.{name}": (inner, width) for name in ("ffn_gate", "ffn_up")},
        **{f"blk.0.{name}": (width, inner) for name in ("attn_output", "ffn_down")},
    }
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class _Options(ctypes.Structure):
    """Room for a struct of options that is passed by value. Its fields vary with the build."""

    _fields_ = (("words", ctypes.c_int32 * 128),)


class _Text(ctypes.Structure):
    """Older builds have no length, and read it as flags that do not bear on a picture."""

    _fields_ = (("text", ctypes.c_char_p), ("length", ctypes.c_size_t), ("flags", ctypes.c_int64))


def _embed(found: str, projector: str, folder: Path, width: int, threads: int, *shape: int) -> None:
    mtmd, pointer, size = ctypes.CDLL(found), ctypes.c_void_p, ctypes.c_size_t

    def call(name: str, *arguments: Any, gives: Any = pointer) -> Any:
        function = mtmd[name]
        function.restype = gives
        result = function(*arguments)
        if result is None and gives is pointer:
            sys.exit(f"{name} failed")
        return pointer(result) if gives is pointer else result

    call("llama_backend_init", gives=None)
    call("ggml_backend_load_all", gives=None)
    options = call("llama_model_default_params", gives=_Options)
    model = call("llama_model_load_from_file", os.fsencode(folder / "text.gguf"), options)

    # In every build, use_gpu comes first, and these fields have fixed places around media_marker.
    options, marker = (
        call("mtmd_context_params_default", gives=_Options),
        call("mtmd_default_marker"),
    )
    at = bytes(options).index(bytes(marker)) // 4
    use_gpu, n_threads, flash_attention, warmup, least, most = 0, at - 3, *range(at + 2, at + 6)
    for place in (use_gpu, flash_attention, warmup):
        options.words[place] = 0
    options.words[n_threads], options.words[least], options.words[most] = threads, 1, _MOST_TOKENS
    context = call("mtmd_init_from_file", os.fsencode(projector), model, options)

    data = (folder / "media").read_bytes()
    if len(shape) == 1:
        bitmap = call("mtmd_bitmap_init_from_audio", size(shape[0]), data)
    else:
        bitmap = call("mtmd_bitmap_init", shape[1], shape[0], data)
    prompt, chunks = ctypes.string_at(marker), call("mtmd_input_chunks_init")
    text = ctypes.byref(_Text(prompt, len(prompt), 0))
    if call(
        "mtmd_tokenize", context, chunks, text, ctypes.byref(bitmap), size(1), gives=ctypes.c_int
    ):
        sys.exit("mtmd_tokenize failed")
    count = call("mtmd_input_chunks_size", chunks, gives=size)
    pieces = (call("mtmd_input_chunks_get", chunks, size(number)) for number in range(count))
    *_, last = (
        each for each in pieces if call("mtmd_input_chunk_get_type", each, gives=ctypes.c_int)
    )
    if call("mtmd_encode_chunk", context, last, gives=ctypes.c_int):
        sys.exit("mtmd_encode_chunk failed")
    tokens = call("mtmd_input_chunk_get_n_tokens", last, gives=size)
    vectors = ctypes.string_at(call("mtmd_get_output_embd", context), 4 * tokens * width)
    (folder / "vectors").write_bytes(vectors)


if __name__ == "__main__":
    _embed(sys.argv[1], sys.argv[2], Path(sys.argv[3]), *map(int, sys.argv[4:]))
