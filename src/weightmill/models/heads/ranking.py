"""A reranker's head, which turns a query and a document into scores."""

from collections.abc import Sequence

import numpy as np

from weightmill.errors import WeightmillError, WrongTarget, warn
from weightmill.models.gguf.draft import Draft
from weightmill.models.heads.pooling import RANK, add_pooling_type, module_config, require_only
from weightmill.sources.checkpoints.modules import modules_of
from weightmill.sources.checkpoints.reranker import is_qwen3_reranker
from weightmill.tensors.recipes.tensor import constant
from weightmill.tensors.recipes.views import slice_rows, take

# The question that Qwen3-Reranker was trained to answer, with its card's default instruction.
QUESTION = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
ANSWERS = ("yes", "no")


def add_classifier(file: Draft, module: str, width: int) -> None:
    """An encoder's last layer, with a score for each label."""
    labels = _labels(file, module)
    require_only(file.saved.checkpoint)
    _add_labels(file, labels)
    file.copy("cls.output", module, len(labels), width, bias=True)


def add_choice(file: Draft, width: int) -> None:
    """A decoder's head, whose first label's probability is the score. llama.cpp adds a softmax."""
    checkpoint = file.saved.checkpoint
    require_only(checkpoint, "LogitScore")
    rows = file.tensors["token_embd.weight"].shape[0]
    head = file.tensors.pop("output.weight", None)
    if not file.saved.has("score.weight"):
        if head is None and not checkpoint.config.get("tie_word_embeddings"):
            raise WeightmillError(
                f"{checkpoint.label} has neither lm_head.weight nor score.weight to rerank with."
            )
        (matrix,) = (head or file.tensors["token_embd.weight"]).parts
        _add_labels(file, ANSWERS, warned=False)
        file.put("cls.output", take(matrix, _answer_ids(file, rows)))
        _add_question(file, rows)
        return
    labels = _labels(file, "score")
    score = file.take("score.weight", len(labels), width)
    if len(labels) == 1:  # The softmax of a logit and 0 is the logit's sigmoid.
        parts = [score, constant(score.name, np.zeros((1, width), np.float32))]
    else:  # Of two labels, the second is the relevant one.
        parts = [slice_rows(score, 1, 2), slice_rows(score, 0, 1)] if len(labels) == 2 else [score]
    _add_labels(file, labels if len(labels) > 2 else ANSWERS, warned=len(labels) > 2)
    file.put("cls.output", *parts)
    if is_qwen3_reranker(checkpoint):
        _add_question(file, rows)


def _labels(file: Draft, module: str) -> list[str]:
    weight = file.saved.peek(f"{module}.weight")
    if weight is None:
        raise WrongTarget(
            f"{file.saved.checkpoint.label} has no {module}.weight to score with, so it is no "
            "reranker. Set task=embed, or use a model saved for sequence classification."
        )
    names = file.saved.checkpoint.config.get("id2label")
    names = names if isinstance(names, dict) else {}
    return [str(names.get(str(n)) or f"LABEL_{n}") for n in range(max(weight.rows, 1))]


def _add_labels(file: Draft, labels: Sequence[str], *, warned: bool = True) -> None:
    add_pooling_type(file, RANK)
    file.writer.add_classifier_output_labels(labels)
    if warned and len(labels) > 1:
        warn(
            f"{file.saved.checkpoint.label} has {len(labels)} labels. llama-server ranks by the "
            f"first, {labels[0]!r}; llama-embedding prints the scores of all."
        )


def _answer_ids(file: Draft, rows: int) -> list[int]:
    checkpoint = file.saved.checkpoint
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
    tokens = file.saved.vocabulary(rows).tokens
    if absent := [answer for answer in ANSWERS if answer not in tokens]:
        raise WrongTarget(
            f"A reranker answers yes or no, and {checkpoint.label} has no token {absent[0]!r}."
        )
    return [tokens.index(answer) for answer in ANSWERS]


def _add_question(file: Draft, rows: int) -> None:
    named = {"rerank", *file.saved.vocabulary(rows).chat_templates} - {"default"}
    file.writer.add_string("tokenizer.chat_template.rerank", QUESTION)
    file.writer.add_array("tokenizer.chat_templates", sorted(named))
    if not is_qwen3_reranker(file.saved.checkpoint):
        warn(
            f"Nothing marks {file.saved.checkpoint.label} as a Qwen3-Reranker. The output asks it "
            "that model's question, which suits only a model that was trained on it."
        )
