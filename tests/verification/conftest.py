import functools

import pytest
from models import tiny_model
from planting import chat_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """One small model of each family, shared by the tests, which must not change it."""
    return functools.cache(lambda family: tiny_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat") / "source")
