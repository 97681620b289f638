import numpy as np
import pytest


@pytest.fixture
def run(device, stream):
    """Launch the kernel `k` of a source. NumPy arrays go to the device, and all come back."""

    def launch(source, grid, block, *args, name="k", **options):
        given = [device.asarray(each) if isinstance(each, np.ndarray) else each for each in args]
        stream.launch(device.compile(source).kernel(name), grid, block, *given, **options)
        stream.synchronize(timeout=60)
        return [there.numpy() for there, here in zip(given, args, strict=True) if there is not here]

    return launch
