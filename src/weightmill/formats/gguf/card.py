"""A model card as the fields of a GGUF file."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gguf import GGUFValue, GGUFWriter, Keys, size_label

from weightmill.formats.cards.front import HUB, Card
from weightmill.formats.gguf.model import GgufModel
from weightmill.formats.gguf.naming import named
from weightmill.settings import Settings
from weightmill.sources.hub.client import is_hub_id

TENSOR_TYPES = "quantize.tensor_types"
# What a GGUF source says of its origin. Other converters fill these from local paths.
_ORIGIN = re.compile(
    r"general\.(license.*|languages|base_model\..*|dataset\..*|tags|basename|finetune|source\..*)"
    r"|quantize\.imatrix\.(file|dataset)"
)


def card_in(fields: Mapping[str, Any]) -> Card:
    """What a GGUF file's own fields say, given their values."""
    licence = str(fields.get(Keys.General.LICENSE, ""))
    # Several of the hub's ids are joined with bare commas, and a licence in words has spaces.
    licences = licence.split(",") if re.fullmatch(r"[\w.+-]+(,[\w.+-]+)+", licence) else [licence]
    keys = (key for key in fields if re.fullmatch(r"general\.base_model\.\d+\.repo_url", key))
    bases = (str(fields[key]).removeprefix(f"{HUB}/") for key in keys)
    languages = fields.get(Keys.General.LANGUAGES)
    return Card(
        licenses=tuple(filter(None, licences)),
        license_name=str(fields.get(Keys.General.LICENSE_NAME, "")),
        license_link=str(fields.get(Keys.General.LICENSE_LINK, "")),
        languages=tuple(map(str, languages)) if isinstance(languages, list) else (),
        unconfirmed=tuple(filter(is_hub_id, bases)),
    )


def published_model(model: GgufModel, settings: Settings, card: Card) -> GgufModel:
    """The model under its name, with its size and what its card says."""
    model = named(model, settings)
    kept = {key: field for key, field in model.fields.items() if not _ORIGIN.fullmatch(key)}
    leading = (Keys.General.ARCHITECTURE, Keys.General.TYPE, Keys.General.NAME)
    first = {key: kept[key] for key in leading if key in kept}
    fields = _card_fields(card, _size(model), settings.tensor_types)
    return replace(model, fields=first | fields | kept)


def _card_fields(card: Card, size: str, tensor_types: str | None) -> dict[str, GGUFValue]:
    writer = GGUFWriter(None, "unused")  # It leaves out what is empty.
    writer.add_size_label(size)
    writer.add_license(",".join(card.licenses))
    writer.add_license_name(card.license_name)
    writer.add_license_link(card.license_link)
    if card.base_models:
        writer.add_base_model_count(len(card.base_models))
    for number, repo in enumerate(card.base_models):
        organization, _, name = repo.rpartition("/")
        writer.add_base_model_name(number, name)
        writer.add_base_model_organization(number, organization)
        writer.add_base_model_repo_url(number, f"{HUB}/{repo}")
    writer.add_languages(card.languages)
    writer.add_string(TENSOR_TYPES, " ".join((tensor_types or "").split()))
    fields: dict[str, GGUFValue] = writer.kv_data[0]
    del fields[Keys.General.ARCHITECTURE]
    return fields


def _size(model: GgufModel) -> str:
    """Such as 135M, or 8x7B for a mixture."""
    total = sum(math.prod(tensor.shape) for tensor in model.tensors)
    stacks = [tensor.shape for tensor in model.tensors if "_exps." in tensor.name]
    routed, experts = sum(map(math.prod, stacks)), max((shape[0] for shape in stacks), default=0)
    label: str = size_label(total, total - routed, routed // max(experts, 1), experts)
    return label
