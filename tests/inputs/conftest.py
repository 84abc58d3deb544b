import pytest
from input_forms import Mill


@pytest.fixture(scope="session")
def mill(tmp_path_factory):
    return Mill(tmp_path_factory.mktemp("mill"))
