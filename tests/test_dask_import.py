"""Dask is optional, and is imported only when it is used."""

import pytest

import aiocl
from tests.support import run_python


def test_dask_is_imported_at_the_first_use_of_aiocl_dask():
    pytest.importorskip("distributed")
    child = run_python("""
        import sys, aiocl
        from aiocl import *
        assert not {"dask", "distributed"} & set(sys.modules)
        print(aiocl.dask.map.__name__, sorted(aiocl.dask.__all__))
    """)
    names = ["RuntimePlugin", "Shared", "imap", "map", "map_blocks", "share"]
    assert child.stdout == f"map {names}\n", child.stderr


def test_a_missing_extra_says_what_to_install():
    child = run_python("""
        import sys, aiocl
        sys.modules["distributed"] = None
        aiocl.dask
    """)
    assert "pip install distributed" in child.stderr


def test_other_names_are_still_missing():
    assert not hasattr(aiocl, "desk")
