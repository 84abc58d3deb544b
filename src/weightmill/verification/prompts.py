# ruff: noqa: RUF001
"""The fixed text of the behaviour checks. Changing it calls for new measurements of the limits."""

# Of each prompt, for the logits. The ids are compared in full.
MOST_TOKENS = 64

PROMPTS = {
    "english": (
        "The mill stood at the bend of the river, where the water ran fastest. Every morning the "
        "farmers brought their grain to the mill, and every evening they carried the flour home. "
        "When the river froze in winter, the wheel stopped, and the miller didn't work until the "
        "river ran again in the spring."
    ),
    "french": "Le meunier pèse le blé à l'aube, puis il déjeune près de la rivière avec sa sœur.",
    "german": "Früher drehte der Fluss das große Rad, und die Müllerin zählte die Säcke.",
    "russian": "Старая мельница стоит у реки, и колесо шумит всю ночь.",
    "chinese": "河边有一座老磨坊，水车日夜不停地转。",
    "japanese": "川のそばに古い水車があります。パンを焼きましょう。",
    "arabic": "تقع الطاحونة القديمة بجانب النهر.",
    "code": "def total(sacks):\n    weight = 0\n    for sack in sacks:\n\t\tweight += sack.kg\n",
    "numbers": "In 1847 it ground 12,305 kg:  3.5% more, or $1024 at 9:30. Well done! 🌾🙂",
}

# For a source without a chat template.
SPECIAL = "The wheel stopped.{eos}The river froze."

QUERY = "When does the wheel of the mill stop?"
DOCUMENTS = {
    "answer": "The wheel of the mill stops in winter, when the river freezes.",
    "related": "Every morning the farmers bring their grain to the mill.",
    "wheel": "A bicycle has two wheels and a chain.",
    "unrelated": "In 1847 bread cost 3.5% more than the year before.",
    "french": "La roue du moulin s'arrête en hiver.",
}

SPEECH = "Thank you very much for listening to this short story about a small house in the city."
