import pytest
from support import build, sha256


@pytest.fixture(scope="session")
def example_sha256(tmp_path_factory):
    """Of the embedded example, as this checkout builds it."""
    return sha256(build(tmp_path_factory.mktemp("example"), "model.pap"))
