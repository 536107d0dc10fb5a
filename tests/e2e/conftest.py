import pytest

import peers


@pytest.fixture
def orthanc(tmp_path):
    server = peers.Orthanc(tmp_path)
    with server.run_server():
        yield server
