"""Decides when a request is sent and to which ranks, and books its load there.

A request enters as a `RequestShape` and leaves with a `Booking`:

1. `admission` is the entrance on the event loop. Everything behind it is synchronous and is handed the time,
   so the same code runs in virtual time.
2. `gate` makes it wait if its conversation has no room in the caches (`waiting_room`, `conversations`).
3. `scheduler` makes a `Candidate` of each rank that could serve it (`candidates`, `shortlist`), and one of
   the `policies` picks the cheapest, using the measures in `load` and `popularity`. Its decode rank
   serves it alone if that is cheaper (`bypass`).
4. `dispatcher` sends it if that rank is about to be free (`free_ranks`). Otherwise it holds the request in
   the model's `queue`, ordered by `priority` and length, or refuses it with a 429 (`shedding`).
5. `booking` counts its load on the chosen ranks until it is released. Each prefill that ends corrects the
   time estimates (`prefill_timer`, `speed`).

A request is served *whole* if one rank both prefills and decodes it, and *split* if it has a leg on each
side. A constant named `*_TARGETS` is a multiple of `--ttft-target`. The constants were tuned in simulation
with benchmarks/goodput.py, not on GPUs.
"""
