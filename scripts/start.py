"""Snakemake's own command, started with less waste, for `weightmill build`."""

import gc
import importlib
import sys
import types

gc.disable()  # Searching Snakemake's modules for garbage while they load takes a fifth of it.
# The Slurm plugin, if it is installed, loads pandas for a report that few runs make.
deferred = sys.modules["pandas"] = types.ModuleType("pandas")
deferred.__getattr__ = lambda name: getattr(_pandas(), name)  # type: ignore[method-assign]


def _pandas() -> types.ModuleType:
    if sys.modules.get("pandas") is deferred:
        del sys.modules["pandas"]
    return importlib.import_module("pandas")


main = importlib.import_module("snakemake.cli").main
if sys.modules.get("pandas") is deferred:
    del sys.modules["pandas"]
gc.freeze()
gc.enable()
sys.argv[0] = "snakemake"
main()
