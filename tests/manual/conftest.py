import pytest

from support.manual import Manual


@pytest.fixture
def manual(monkeypatch, capsys, tmp_path):
    return Manual(monkeypatch, capsys, tmp_path)
