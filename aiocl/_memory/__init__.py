"""Device memory and pinned memory: handing it out, pooling it and taking it back.

Methods are called under the engine's lock, unless they name a thread.
"""
