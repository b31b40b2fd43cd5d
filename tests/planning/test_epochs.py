"""The arithmetic of an epoch, for any numbers."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from videoarray._planning.epochs import EpochOptions, plan


@settings(deadline=None, max_examples=200, database=None)
@given(
    length=st.integers(1, 90),
    size=st.integers(1, 9),
    count=st.integers(1, 9),
    gop=st.integers(1, 40),
    room=st.integers(0, 100),
    shuffle=st.booleans(),
    seed=st.none() | st.integers(0, 9),
)
def test_shards_hold_each_item_once_and_the_buffer_overwrites_none(
    length, size, count, gop, room, shuffle, seed
):
    batches = []
    for number in range(count):
        options = EpochOptions.checked(size, None, None, shuffle, seed, (number, count))
        epoch = plan(options, range(length), np.array([0]), np.arange(0, length, gop), room)
        batches.append(epoch.batches())
        if epoch.order is not None:
            buffer, read = {}, 0
            for place in epoch.order:
                while read <= place:
                    assert buffer.setdefault(epoch.slots[read], read) == read and len(buffer) <= max(1, room)
                    read += 1
                assert buffer.pop(epoch.slots[place]) == place
    assert sorted(item for shard in batches for batch in shard for item in batch) == list(range(length))
    assert all(0 < len(batch) <= size for shard in batches for batch in shard)
    assert np.ptp([len(shard) for shard in batches]) <= (size == 1 or length < count)
