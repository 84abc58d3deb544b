"""The inputs of a release that a download holds, for `reproduce` and `verify`."""

from pathlib import Path

from weightmill.formats.cards.markdown import front_matter
from weightmill.formats.gguf.card import card_in
from weightmill.formats.gguf.header import read_header
from weightmill.release.facts import CARD, MATRIX, PROVENANCE, TEMPLATE
from weightmill.sources.checkpoints.files import read_json


def shipped_settings(folder: Path, scratch: Path) -> dict[str, str]:
    """The settings that name them. A card is written to `scratch`, from what the files took of
    the publisher's: README.md may have been edited since.
    """
    files = {"imatrix": folder / MATRIX, "chat_template": folder / TEMPLATE}
    recorded = read_json(folder / PROVENANCE) if (folder / PROVENANCE).is_file() else {}
    headers = (read_header(path).fields for path in sorted(folder.glob("*.gguf")))
    models = (fields for fields in headers if "general.size_label" in fields)
    if "card" in recorded.get("inputs", ()) and (fields := next(models, None)):
        card = card_in(fields)
        matter = {
            "license": list(card.licenses),
            "license_name": card.license_name,
            "license_link": card.license_link,
            "language": list(card.languages),
            "base_model": list(card.unconfirmed),
        }
        files["card"] = scratch / CARD
        files["card"].write_text(front_matter(matter), "utf-8")
    return {name: str(path.absolute()) for name, path in files.items() if path.is_file()}
