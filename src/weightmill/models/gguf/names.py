from weightmill.models.decoder.names import *  # noqa: F403
from weightmill.models.reading.family import Graph as Architecture  # noqa: F401
