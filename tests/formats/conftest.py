import pytest

from tests.formats.writers import WRITERS


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DTENSOR_INPUT_CACHE", str(folder))
    return folder


@pytest.fixture(params=WRITERS)
def kind(request):
    return request.param
