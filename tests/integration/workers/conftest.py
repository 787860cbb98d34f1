import shutil

import pytest

from tests.support.vms import SMALL, holding, open_machines, stock


@pytest.fixture(scope="session")
def image():
    return stock("base")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Too long for a socket's address, and with characters that QEMU's options treat specially."""
    root = tmp_path_factory.mktemp("machines")
    yield root / ("a long, odd: name=" * 8)
    shutil.rmtree(root)


@pytest.fixture(scope="session")
async def machines(folder):
    machines = await open_machines(folder)
    yield machines
    await machines.close()


@pytest.fixture
async def machine(machines, image):
    """A fresh clone of the smallest shape that a job may ask for."""
    async with holding(machines.restore(image, SMALL)) as machine:
        yield machine
