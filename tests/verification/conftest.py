import functools

import pytest
from models import tiny_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """One small model of each family, shared by the tests, which must not change it."""
    return functools.cache(lambda family: tiny_model(family, tmp_path_factory.mktemp(family)))
