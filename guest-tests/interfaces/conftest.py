import pytest


@pytest.fixture
def ring(uring):
    """The earlier name of `uring`, for the tests that users keep in this directory."""
    return uring
