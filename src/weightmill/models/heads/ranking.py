"""A reranker's head, which turns a query and a document into scores."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightmill import losses
from weightmill.errors import WeightmillError, WrongTarget, warn
from weightmill.models.heads.by_name import is_qwen3_reranker
from weightmill.models.heads.pooling import RANK, module_config, require_only
from weightmill.models.reading.config import Config
from weightmill.models.reading.rows import Weight, unused
from weightmill.sources.checkpoints.modules import modules_of
from weightmill.tensors.recipes.arithmetic import subtract
from weightmill.tensors.recipes.tensor import Tensor, constant
from weightmill.tensors.recipes.views import concatenate, split, take

# The question that Qwen3-Reranker was trained to answer, with its card's default instruction.
QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
ANSWERS = ("yes", "no")
_DENIAL = re.compile(r"(?i)irrelevant|unrelated|no(t|n)?([_ -].*)?|false|neg(ative)?|bad")


def ranking_fields(c: Config) -> dict[str, Any]:
    """llama-server ranks by the first score, so that one must say how relevant a document is."""
    checkpoint, is_decoder = c.saved.checkpoint, bool(c.table.head)
    require_only(checkpoint, *["LogitScore"] * is_decoder)
    is_asked = is_decoder and not c.saved.has("score.weight")
    labels = list(ANSWERS) if is_asked else _labels(c)
    if len(labels) > 2:
        warn(
            f"{checkpoint.label} has {len(labels)} labels. llama-server ranks by the first, "
            f"{labels[0]!r}; llama-embedding prints the scores of all."
        )
    elif is_decoder:
        labels = list(ANSWERS)
    elif len(labels) == 2:
        labels = [labels[relevant(labels)]]
    has_question = is_asked or (is_decoder and is_qwen3_reranker(checkpoint))
    fields = {"pooling_type": RANK, "classifier.output_labels": labels}
    return fields | (_question(c) if has_question else {})


def classifier(c: Config) -> Weight:
    """An encoder's last layer. Two labels become one score: the log-odds of the relevant one."""
    labels = _labels(c)

    def log_odds(both: Tensor) -> Tensor:
        scores, first = split(both, 1, 1), relevant(labels)
        return subtract(scores[first], scores[1 - first])

    step = log_odds if len(labels) == 2 else None
    return Weight(c.classifier, (len(labels), c.d_model), "cls.output", bias=True, step=step)


def choice(c: Config) -> Iterator[Weight]:
    """A decoder's head, whose first label's probability is the score. llama.cpp adds a softmax."""
    if c.task != "rerank":
        yield unused("score.", when=c.task == "embed")
    elif c.saved.has("score.weight"):
        labels = _labels(c)
        shape = (len(labels), c.d_model)
        yield Weight("score", shape, "cls.output", step=lambda rows: _ordered(rows, labels))
    elif c.tied and not c.fields.flag("tie_word_embeddings"):
        raise WeightmillError(
            f"{c.saved.checkpoint.label} has neither lm_head.weight nor score.weight to rerank "
            "with."
        )
    else:
        module, shape = c.table.embedding if c.tied else c.table.head, (c.vocab_size, c.d_model)
        yield Weight(module, shape, "cls.output", step=lambda rows: take(rows, _answer_ids(c)))


def _ordered(score: Tensor, labels: list[str]) -> Tensor:
    if len(labels) == 1:  # The softmax of a logit and 0 is the logit's sigmoid.
        return concatenate([score, constant(score.name, np.zeros(score.shape, np.float32))])
    return take(score, [1, 0]) if len(labels) == 2 and relevant(labels) else score


def relevant(labels: list[str]) -> int:
    """Of two labels the second, unless its name alone is a denial."""
    denies = [bool(_DENIAL.fullmatch(label)) for label in labels]
    return 0 if denies == [False, True] else 1


def _labels(c: Config) -> list[str]:
    weight, checkpoint = c.saved.peek(f"{c.classifier}.weight"), c.saved.checkpoint
    if weight is None:
        raise WrongTarget(
            f"{checkpoint.label} has no {c.classifier}.weight to score with, so it is no "
            "reranker. Set task=embed, or use a model saved for sequence classification."
        )
    names = checkpoint.config.get("id2label")
    names = names if isinstance(names, dict) else {}
    return [str(names.get(str(n)) or f"LABEL_{n}") for n in range(max(weight.rows, 1))]


def _answer_ids(c: Config) -> list[int]:
    checkpoint, rows = c.saved.checkpoint, c.vocab_size
    for module in modules_of(checkpoint):
        if module.kind == "LogitScore":
            config = module_config(checkpoint, module)
            ids = [config.get(f"{answer}_token_id") for answer in ("true", "false")]
            sound = [id_ for id_ in ids if type(id_) is int and 0 <= id_ < rows]
            if len(sound) == len(ids):
                return sound
            raise WrongTarget(
                f"{module.folder}/config.json of {checkpoint.label} must give the ids of a true "
                "and a false token, between which llama.cpp chooses."
            )
    tokens = c.saved.vocabulary(rows).tokens
    if absent := [answer for answer in ANSWERS if answer not in tokens]:
        raise WrongTarget(
            f"A reranker answers yes or no, and {checkpoint.label} has no token {absent[0]!r}."
        )
    return [tokens.index(answer) for answer in ANSWERS]


def _question(c: Config) -> dict[str, Any]:
    checkpoint = c.saved.checkpoint
    if not is_qwen3_reranker(checkpoint):
        doubt = (
            f"Nothing marks {checkpoint.label} as a Qwen3-Reranker. The output asks it that "
            "model's question, which suits only a model that was trained on it."
        )
        if modules_of(checkpoint):  # It is a reranker with a question of its own.
            losses.refuse("task", doubt)
        else:
            warn(doubt)
    named = {"rerank", *c.saved.vocabulary(c.vocab_size).chat_templates} - {"default"}
    return {"tokenizer.chat_template.rerank": QUESTION, "tokenizer.chat_templates": sorted(named)}
