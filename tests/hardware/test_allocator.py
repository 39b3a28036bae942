import random

import pytest

from torchtailor.hardware.allocator import MIB, CachingAllocator, ExpandableAllocator, is_expandable


@pytest.mark.parametrize(
    ("requests", "reserved"),
    [([1], 2), ([MIB, MIB], 2), ([MIB, MIB, 1], 4), ([MIB + 1], 20), ([9 * MIB] * 3, 40), ([11 * MIB], 12)],
)
def test_segment_sizes(requests, reserved):
    allocator = CachingAllocator()
    for nbytes in requests:
        allocator.allocate(nbytes)
    assert allocator.most_reserved == reserved * MIB


@pytest.mark.parametrize(
    ("allocator", "reserved", "was_pressed"),
    [
        (CachingAllocator(), 300, False),
        (CachingAllocator(limit=250 * MIB), 200, True),
        (CachingAllocator(limit=150 * MIB), 200, True),
        (ExpandableAllocator(), 200, False),
    ],
)
def test_a_freed_segment_is_too_small_for_the_next_request(allocator, reserved, was_pressed):
    allocator.free(allocator.allocate(100 * MIB))
    allocator.allocate(200 * MIB)
    assert (allocator.most_reserved, allocator.was_pressed) == (reserved * MIB, was_pressed)


@pytest.mark.parametrize(("kind", "needed"), [(CachingAllocator, 220), (ExpandableAllocator, 140)])
def test_one_tensor_pins_its_segment_or_only_its_pages(kind, needed):
    allocator = kind(limit=0)
    allocator.free(allocator.allocate(100 * MIB))
    first = allocator.allocate(80 * MIB)
    allocator.allocate(20 * MIB)
    allocator.free(first)
    allocator.allocate(120 * MIB)
    assert allocator.most_reserved == needed * MIB


@pytest.mark.parametrize("kind", [CachingAllocator, ExpandableAllocator])
@pytest.mark.parametrize("limit", [0, 2**40])
def test_pieces_never_overlap_and_are_within_what_is_reserved(kind, limit):
    draw, allocator, alive = random.Random(0), kind(limit), []
    for _ in range(500):
        if len(alive) > 20:
            allocator.free(alive.pop(draw.randrange(len(alive))))
        nbytes = int(2 ** draw.uniform(0, 27))
        piece = allocator.allocate(nbytes)
        assert nbytes <= piece.size <= nbytes + MIB + 512
        for other in (other for other in alive if other.is_small == piece.is_small):
            assert piece.address + piece.size <= other.address or other.address + other.size <= piece.address
        alive.append(piece)
        assert sum(piece.size for piece in alive) <= allocator.most_reserved


@pytest.mark.parametrize(
    ("variable", "text", "expected"),
    [
        ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", True),
        ("PYTORCH_ALLOC_CONF", "roundup_power2_divisions:[256:1,>:8], expandable_segments: True", True),
        ("PYTORCH_ALLOC_CONF", "expandable_segments:False", False),
        ("PYTORCH_ALLOC_CONF", "nonsense", False),
    ],
)
def test_the_environment(monkeypatch, variable, text, expected):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv(variable, text)
    assert is_expandable() == expected
