"""Runs the plan on the drivers: call -> plan -> driver -> completion -> loop.

The loop thread owns all state here. Helper threads get plain jobs, and answer through the
mailbox. A method that runs on another thread says so.
"""
