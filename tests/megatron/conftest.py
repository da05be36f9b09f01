import pytest

from tests.megatron.jobs import token_files


@pytest.fixture(scope="session")
def prefixes(tmp_path_factory):
    return token_files(tmp_path_factory.mktemp("tokens"))
