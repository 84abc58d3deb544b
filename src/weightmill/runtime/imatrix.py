"""imatrix.gguf: the importance matrix of the source on a text, as llama-imatrix measures it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from gguf import Keys

from weightmill.errors import WeightmillError
from weightmill.formats.gguf.calibration import open_text
from weightmill.formats.gguf.imatrix import (
    FILE_NAME,
    USUAL_CHUNK_TOKENS,
    dataset_name,
    matrix_layout,
    read_matrix,
)
from weightmill.formats.gguf.write import exact_layout, source_model
from weightmill.formats.inputs import Sources
from weightmill.layout import Batch, Layout, whole_file
from weightmill.measuring import Job, Measurement, Needs, measured
from weightmill.runtime.llama_cpp import tokenize
from weightmill.runtime.programs import run_program
from weightmill.settings import Settings
from weightmill.sources.texts import chat_in, model_text, records

PROGRAM = "llama-imatrix"
PROGRAM_BYTES = 4 * 10**9
_MODEL, _TEXT, _RESULT = "model.gguf", "calibration.txt", "result.gguf"
_SURELY_LONG_ENOUGH = 1 << 17  # characters


def describe(sources: Sources, settings: Settings) -> Layout:
    if settings.calibration is None:
        raise WeightmillError(
            "imatrix.gguf is measured on a text. Name one with --config calibration=TEXT."
        )
    if os.path.isdir(settings.calibration):
        raise WeightmillError(
            f"calibration={settings.calibration} is a folder, and named types take their matrix "
            "from a text. Give calibration=TEXT, or imatrix=FILE."
        )
    open_text(sources, "calibration", settings.calibration)
    path, model = Path(settings.calibration), source_model(sources, settings)
    fields = {key: field.value for key, field in {**model.fields, **model.tokenizer}.items()}
    if Keys.LLM.DECODER_START_TOKEN_ID.format(arch=model.architecture) in fields:
        raise WeightmillError(
            f"{PROGRAM} cannot run {model.architecture}, an encoder-decoder. Leave out calibration."
        )
    text = model_text(path, "calibration", chat_in(fields))
    context = fields.get(Keys.LLM.CONTEXT_LENGTH.format(arch=model.architecture))
    step = Imatrix(
        "the importance matrix",
        Batch("the unquantised model", {_MODEL: list(exact_layout(sources, settings, model))}),
        text,
        dataset_name(path.name),
        chunk=min(USUAL_CHUNK_TOKENS, context or USUAL_CHUNK_TOKENS),
        is_plain=text == records(path, "calibration")[0].content,
    )
    [folder] = measured(step)
    return [whole_file(folder / FILE_NAME)]


@dataclass(frozen=True, eq=False)
class Imatrix(Measurement):
    rule = "compute_imatrix"
    model: Batch
    text: str
    dataset: str  # the name that the matrix gives the text
    chunk: int  # tokens
    is_plain: bool  # whether the text is a file as it stands, in which the program reads \n

    @property
    def needs(self) -> Needs:
        return Needs(programs=(PROGRAM,), code=("formats/gguf/imatrix.py",), memory=PROGRAM_BYTES)

    def run(self, job: Job) -> None:
        model = job.path(self.model) / _MODEL
        is_short = len(self.text) < _SURELY_LONG_ENOUGH
        if is_short and (count := len(tokenize(model, self.text))) < 2 * self.chunk:
            raise WeightmillError(
                f"The calibration text {job.settings.calibration} is too short: it has {count} "
                f"tokens, and {PROGRAM} needs {2 * self.chunk}. A good matrix takes some tens of "
                "thousands, of varied text."
            )
        options = {
            "--model": model.absolute(),
            "--file": _TEXT,
            "--output": _RESULT,
            "--ctx-size": self.chunk,
            "--batch-size": self.chunk,  # The program holds the logits of a whole batch.
            "--threads": job.threads,
            "--fit": "off",
            "--output-frequency": 1 << 30,
            # It cuts the text into chunks, and aborts on a model that wants EOS after each.
            "--override-kv": f"{Keys.Tokenizer.ADD_EOS}=bool:false",
        }
        arguments = [str(word) for pair in options.items() for word in pair]
        arguments += ["--no-ppl", "--parse-special", *([] if self.is_plain else ["--no-escape"])]
        (job.scratch / _TEXT).write_bytes(self.text.encode())
        (job.scratch / _RESULT).unlink(missing_ok=True)
        run_program(PROGRAM, arguments, "compute the importance matrix", job.scratch)
        matrix = replace(read_matrix(job.scratch / _RESULT), dataset=self.dataset)
        with open(job.folder / FILE_NAME, "wb") as file:
            for piece in matrix_layout(matrix):
                file.write(piece if isinstance(piece, bytes) else piece.load().tobytes())
