"""GLM-5.3-Flash as it is published: the text model beside a vision tower."""

from weightmill.models.reading.wrapper import Nested

FAMILY = Nested("GLM-5-Next", "glm5_next_text", towers=("visual",))
