"""Small trained tokenizers in each of the forms that checkpoints have, and text to try them on."""

import io
import json

from models import END, TEXT
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from weightmill.sources.checkpoints.checkpoint import Checkpoint
from weightmill.sources.tokenizers.load import read_vocabulary

SAMPLES = (
    "def weigh(sacks):\n\tif len(sacks) >= 10:  # TODO\n        return {'a/b': x_1**2}\r\n\r\n",
    "In 1848,  365 mills ground 1234567.890 kg; 3.14e-10, ٣٤٥ and x²",
    "Café naïve, größer, señor, Ångström: they DIDN'T, we've, it's. CamelCase HTTPServer",
    "水車が回る。水车转动，물레방아가 돈다. Мельница мелет.",
    "emoji 🦙🌾 👩‍👩‍👧 🇯🇵!!  two spaces\n\n\n  three lines, a\\n backslash \\t   ",
)
CORPUS = [TEXT, *SAMPLES]


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, change):
    value = json.loads(path.read_bytes())
    change(value)
    write_json(path, value)


def splitting_on(*patterns, behavior="isolated", invert=False):
    splits = [pre_tokenizers.Split(Regex(pattern), behavior, invert) for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([*splits, to_bytes])


def byte_bpe(pre_tokenizer=None, size=320, whole_text=False, corpus=CORPUS, **options):
    """With `whole_text`, merges are learnt across words, so that a wrong split changes ids."""
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=not whole_text)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(False)
    return tokenizer


def sentencepiece_model(**options):
    """A serialised model, by default a BPE trained as Llama's was."""
    import sentencepiece

    model = io.BytesIO()
    llama = {
        "model_type": "bpe",
        "vocab_size": 480,
        "byte_fallback": True,
        "character_coverage": 0.98,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(CORPUS).splitlines()),
        model_writer=model,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **llama | options,
    )
    return model.getvalue()


def checkpoint_in(folder, **config):
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return Checkpoint(folder.name, folder, config, {}, {}, files, ())


def vocabulary_in(folder, rows=320, **config):
    return read_vocabulary(checkpoint_in(folder, **config), rows)
