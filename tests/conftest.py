import pytest
import torch

# The allocator's events are recorded on one thread only.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
