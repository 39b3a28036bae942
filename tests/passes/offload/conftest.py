import pytest
import torch

from torchtailor.passes import mapped_files
from torchtailor.passes.offload import storages


@pytest.fixture(params=["mapped", "copied", "unreadable"])
def transport(request, monkeypatch):
    """A CPU computes on a file's pages. A GPU copies, and cannot read what is on disk in between."""
    if request.param == "mapped" and not mapped_files.PAGES_ON_DEMAND:
        pytest.skip("needs Linux")
    if request.param != "mapped":
        monkeypatch.setattr(storages._Real, "_is_mapped", False)
    if request.param == "unreadable":
        if not hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
            pytest.skip("this torch would crash, and not raise")
        monkeypatch.setattr(storages, "is_readable", lambda slot, device: False)
    return request.param
