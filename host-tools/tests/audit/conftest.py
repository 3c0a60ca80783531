import pytest
from audited import auditing


@pytest.fixture(scope="module")
def audit():
    with auditing() as judge:
        yield judge
