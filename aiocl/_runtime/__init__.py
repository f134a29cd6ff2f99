"""Wires the parts together, opens and closes them, and plans every command."""
