"""Where a private name is gone, only the feature that needs it is off, and it says so."""

import sys
from types import ModuleType

import pytest
import torch

import torchops
from torchops._compat import compiler
from torchops._patching import hooks, inductor


def test_a_function_still_runs_without_the_way_to_keep_it_uncompiled(monkeypatch):
    monkeypatch.delattr(torch, "_disable_dynamo")
    with pytest.warns(RuntimeWarning, match="compiled code is off.*_disable_dynamo"):
        assert compiler.never_compiled(abs)(-3) == 3


def test_the_import_survives_without_effects(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._library.effects", None)
    with pytest.warns(RuntimeWarning, match="detops::randperm apart in compiled code is off"):
        compiler.keep_every_call("detops::randperm")


def test_the_patch_holds_without_the_entry_point_of_inductor(monkeypatch):
    name = "torch._inductor.compile_fx"
    monkeypatch.setitem(sys.modules, name, ModuleType(name))
    monkeypatch.setattr(hooks._of_patch, "_hooks", {name: hooks._of_patch._hooks[name]})
    with pytest.warns(RuntimeWarning, match=f"patch for {name} is off"), torchops.patch():
        assert torch.tensor([1e8, 1.0, -1e8]).sum() == 1


def test_inductor_compiles_as_stock_without_what_our_passes_import(monkeypatch):
    name = "torch._inductor.compile_fx"
    module = ModuleType(name)
    module.compile_fx = lambda graph: f"stock {graph}"
    monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setitem(sys.modules, f"{inductor.__name__}.lowering", None)
    monkeypatch.delattr(inductor, "lowering", raising=False)
    monkeypatch.setattr(
        hooks._of_patch, "_hooks", {name: [inductor.compile_hook._wrap_entry_point]}
    )
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    with torchops.patch(), pytest.warns(RuntimeWarning, match=r"under torch\.compile is off"):
        assert module.compile_fx("graph") == "stock graph"
