"""Running programs whose data does not fit: granting memory, eviction, and the spill store.

All of it lies below the coherence map. A device's replica stays that device's when it is evicted,
so held Ops need no new plan. Methods are called under the engine's lock, unless they name a thread.
"""
