import pytest


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    """Measurements go to the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("QUANT_CONFIG", raising=False)
