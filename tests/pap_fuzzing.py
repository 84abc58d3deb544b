"""What the fuzzer does to a .pap, and with it."""

import json

from fuzzing import damage
from pap_files import put_together, take_apart

from weightmill.formats.pap.read import read
from weightmill.runtime.generation import as_text, generate, load, prompt_ids


def read_and_run(path):
    for weight in read(path).weights.values():
        weight.values.load()
    model = load(path)
    ids = prompt_ids(model, "the café")
    "".join(as_text(model, ids, generate(model, ids, 2)))


def damage_a_section(data, rng):
    """Lengths and offsets are mended, so that each case reaches the section's own reader."""
    pap = take_apart(data)
    whole = 5 * len(pap.tokens)
    choice = rng.randrange(4)
    if choice < 2:
        metadata = json.dumps(pap.metadata).encode()
        at = rng.randrange(len(metadata))
        pap.metadata = metadata[:at] + damage(metadata[at:], rng, span=40)
    elif choice == 2:
        pap.tokenizer = pap.tokenizer[:whole] + damage(pap.tokenizer[whole:], rng)
    else:
        pap.tokenizer = damage(pap.tokenizer, rng)
    return put_together(pap)
