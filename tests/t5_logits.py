"""An encoder-decoder's logits from llama.cpp's library, since none of its programs shows them.

Run as a program: LIBRARY_FOLDER MODEL TEXT_IDS DECODER_IDS OUTPUT.npy, with ids as JSON lists.
"""

import ctypes as c
import json
import sys
from pathlib import Path

import numpy as np


class Options(c.Structure):
    """Room for either kind of llama.h's options, which stay as the library gives them."""

    _fields_ = [("opaque", c.c_uint64 * 64)]


class Batch(c.Structure):
    _fields_ = [("count", c.c_int32), ("pointers", c.c_void_p * 6)]


def main(folder, path, text, given, output):
    suffix = ".dylib" if sys.platform == "darwin" else ".so"
    c.CDLL(str(Path(folder, f"libggml{suffix}"))).ggml_backend_load_all_from_path(folder.encode())
    library = c.CDLL(str(Path(folder, f"libllama{suffix}")))

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        return c.c_void_p(function(*arguments)) if result is c.c_void_p else function(*arguments)

    def run(name, ids):
        array = (c.c_int32 * len(ids))(*ids)
        assert call(name, c.c_int, context, call("batch_get_one", Batch, array, len(ids))) == 0

    options = call("model_default_params", Options)
    model = call("model_load_from_file", c.c_void_p, path.encode(), options)
    context = call("init_from_model", c.c_void_p, model, call("context_default_params", Options))
    call("set_n_threads", None, context, 1, 1)
    size = call("vocab_n_tokens", c.c_int, call("model_get_vocab", c.c_void_p, model))
    run("encode", json.loads(text))
    rows = []
    for id_ in json.loads(given):
        run("decode", [id_])
        rows.append(call("get_logits_ith", c.POINTER(c.c_float), context, -1)[:size])
    np.save(output, np.array(rows, np.float32))


if __name__ == "__main__":
    main(*sys.argv[1:])
