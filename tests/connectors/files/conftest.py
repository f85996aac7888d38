from unittest.mock import patch

import pytest

import raystorm as rs
from raystorm.connectors.files import rotation


@pytest.fixture
def copies_settle_at_once():
    with patch.object(rotation, "COPY_S", -1):
        yield


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def space(tmp_path):
    with rs.Space(tmp_path / "space") as space:
        yield space
