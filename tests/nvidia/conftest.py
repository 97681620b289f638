import pytest
from infinirt_nvidia.driver import load_driver

import infinirt_core as rt


@pytest.fixture
def cuda(gpu):
    """The driver, with the GPU's context current, as another library has it."""
    driver = load_driver()
    previous = driver.get("cuCtxGetCurrent")
    driver.call("cuCtxSetCurrent", driver.get("cuDevicePrimaryCtxRetain", gpu.index))
    yield driver
    driver.call("cuCtxSetCurrent", previous)


@pytest.fixture
def second_gpu(gpu):
    if load_driver().get("cuDeviceGetCount") < 2:
        pytest.skip("there is one GPU")
    return rt.device("nvidia:1")
