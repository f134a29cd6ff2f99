"""Runs commands that are ready, and notices when they end.

Methods are called under the engine's lock, unless they name a thread.
"""
