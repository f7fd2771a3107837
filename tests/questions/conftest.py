import pytest

from tests.questions.shop import Shop


@pytest.fixture(scope="session")
def shop_log():
    return Shop().log(12_000)


@pytest.fixture(scope="session")
def carousel_log():
    return Shop(seen=(1.0, 0.6, 0.35)).log(6_000)
