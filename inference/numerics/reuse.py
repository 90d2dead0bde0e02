"""This module lets a run of similar fits share their compiled programs.

A program holds a user's prior, which can read anything, even a variable that changes later. So
programs are shared only within ``reusing_programs``, and never from one call of sbmtl to the next.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .backend import JAX

# No more programs than this are kept. Fits that are all different would otherwise fill the memory.
_MAX_PROGRAMS = 8


class _Program(NamedTuple):
    identity: tuple[object, ...]
    compiled: Callable[..., Any]


_kept_programs: contextvars.ContextVar[list[_Program]] = contextvars.ContextVar("kept_programs")


@contextlib.contextmanager
def reusing_programs() -> Iterator[None]:
    """Keep what ``run_program`` compiles, until this context ends."""
    token = _kept_programs.set([])
    try:
        yield
    finally:
        _kept_programs.reset(token)


def run_program[T](
    identity: tuple[object, ...],
    function: Callable[..., T],
    data: object,
    *arguments: object,
    is_brief: bool = False,
) -> T:
    """Compile and call ``function(data, *arguments)``.

    ``identity`` must differ between any two functions that could give different results for the
    same arguments. Outside ``reusing_programs``, the data are compiled in as constants, and the
    program is dropped. ``is_brief`` says that it is then too brief to be worth optimising.
    """
    import jax

    programs = _kept_programs.get(None)
    if programs is None:
        return JAX.run_once(functools.partial(function, data), *arguments, is_brief=is_brief)

    program = next((kept for kept in programs if kept.identity == identity), None)
    if program is None:
        program = _Program(identity, jax.jit(function))
        programs.append(program)
        del programs[:-_MAX_PROGRAMS]
    return jax.block_until_ready(program.compiled(data, *arguments))
