"""Tiny programs spend their time compiling, so most tests ask XLA for less, and share what it made."""

import re

import jax
from jax._src import compiler
from jax._src.interpreters import partial_eval
from jax.experimental.compilation_cache import compilation_cache

# What follows is private, and an unknown option is an error, so it is for the release it was tried on.
IS_KNOWN_JAX = jax.__version__.startswith("0.10.")

_QUICKER = {"xla_cpu_use_fusion_emitters": False, "xla_cpu_parallel_codegen_split_count": 1}

_COLLECTIVE = re.compile(r" (all-(gather|reduce|to-all)|collective-permute|reduce-scatter)\(")

_usual_options = compiler.get_compile_options
_usual_write = compiler._cache_write if IS_KNOWN_JAX else None


def _quick_options(*arguments, **keywords):
    options = _usual_options(*arguments, **keywords)
    options.env_option_overrides = [*options.env_option_overrides, *_QUICKER.items()]
    return options


def _write_if_sound(key, seconds, name, backend, executable, callbacks):
    """Leaves out just the programs that `cpu.avoid_cached_programs` is about, so tests can keep the cache."""
    loops_and_branches = executable.hlo_modules()[0].to_string().partition("\nENTRY ")[0]
    if not _COLLECTIVE.search(loops_and_branches):
        _usual_write(key, seconds, name, backend, executable, callbacks)


def configure(*, quick, cache):
    jax.config.update("jax_disable_most_optimizations", quick)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if IS_KNOWN_JAX:
        compiler.get_compile_options = _quick_options if quick else _usual_options
        compiler._cache_write = _write_if_sound
        # Flax asks tracers for a sharding and drops the error, whose text takes a walk of the whole trace.
        partial_eval.DynamicJaxprTracer._origin_msg = lambda tracer: ""
    if cache != jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
        compilation_cache.reset_cache()
