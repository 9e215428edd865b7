import pytest

from tests.system.kubernetes.helm import FLEET, Helm


@pytest.fixture(scope="module")
def helm(tmp_path_factory):
    return Helm(tmp_path_factory.mktemp("helm"))


@pytest.fixture(scope="module")
def fleet(helm):
    """The objects of `fleet.yaml`."""
    return helm.render(FLEET)
