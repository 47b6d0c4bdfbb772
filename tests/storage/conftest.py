import tracemalloc

import pytest

from flowunc import InputError
from flowunc.storage.state_dict import read_checkpoint


@pytest.fixture
def read_bytes(tmp_path):
    """Reads a checkpoint from bytes, and checks the peak memory and any error message."""

    def read_within_limit(data, max_byte_count=2**19):
        path = tmp_path / "checkpoint.pth"
        path.write_bytes(data)
        tracemalloc.start()
        try:
            return read_checkpoint(path)
        except InputError as error:
            if not str(error).isprintable() or len(str(error)) > 2500:
                pytest.fail(f"not a one-line message: {error!r}")
            raise
        finally:
            _, peak_byte_count = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            assert peak_byte_count < max_byte_count

    return read_within_limit
