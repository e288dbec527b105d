"""Admission by working set: keeps the conversations that use a rank's cache from outgrowing it.

Engines evict the least recently used blocks. Once the live conversations need more than the cache, each is
evicted just before its next turn, and nearly every prompt is computed from scratch. So some run from the
cache while the others wait, and they swap places in long slices.

- `table` recognises the conversation that a prompt continues, helped by the client's `hints`.
- `pauses` learns when conversations come back, and so for how long an idle one is worth its room.
- `homes` picks the ranks that hold conversations, and `working_set` follows what each of them must keep.
- `residency` keeps all of that up to date for one model.
- `tenant_use` says which tenants have had the most, and so must make room first.
- `due_times` sets how long each request waits, and `rotation` plans whose slice ends to make room for it.

Every replica learns from the bookings of all, so only the lists of waiting requests need to be exchanged.
"""
