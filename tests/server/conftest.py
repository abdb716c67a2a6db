import pytest

from support.checkpoints import save_tiny
from support.plain import Generator


@pytest.fixture(scope="session")
def plain_model(tmp_path_factory):
    """transformers' own model, with the weights that every server here loads."""
    return save_tiny(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    save_tiny(folder)
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    """The Python API at batch size 1."""
    return Generator.from_pretrained(folder, device="cpu")
