"""Describes the public functions, flags and schemas, and says which changes break a caller."""

import argparse
import importlib
import inspect
import pkgutil
from unittest import mock

import torch

import torchops
from torchops.__main__ import main

PROTOCOLS = {"__init__", "__len__", "__getitem__", "__iter__", "__enter__", "__exit__"}
POSITIONAL = {"POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL"}

# An exported, traced, scripted or compiled program names the operators that it calls, so those
# with an underscore are pinned too. The exceptions are these, which no such program holds.
UNPINNED_OPERATORS = {
    *("_configure_patch", "_patch_counts", "_start_audit", "_finish_audit"),
    *("_preview_scatter_plan", "_plan_reduction", "_permutation_batch"),
    *("_survey_terms", "_deposit_terms", "_repack_sums", "_spread_terms", "_round_sums"),
}


def parameters(function):
    """Each as "name KIND" or "name KIND default"."""
    return [
        f"{each.name} {each.kind.name}"
        + ("" if each.default is each.empty else f" {each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def _public_objects():
    for module in (torchops, torchops.distributed, torchops.torch_scatter):
        for name in module.__all__:
            yield f"{module.__name__}:{name}", getattr(module, name)
    # Libraries also import from torch_scatter's submodules.
    for found in pkgutil.iter_modules(torchops.torch_scatter.__path__):
        if not found.name.startswith("_"):
            module = importlib.import_module(f"torchops.torch_scatter.{found.name}")
            for name in {*torchops.torch_scatter.__all__, "broadcast"} & set(vars(module)):
                if name != "broadcast" or found.name == "utils":
                    yield f"{module.__name__}:{name}", getattr(module, name)


def _members(cls):
    if issubclass(cls, tuple):  # One more field would break unpacking.
        yield "_fields", " ".join(cls._fields)
        return
    own = [base for base in cls.__mro__ if base.__module__.startswith("torchops")]
    for name in {name for base in own for name in vars(base)}:
        if name in PROTOCOLS or not name.startswith("_"):
            member = getattr(cls, name)
            yield name, parameters(member) if callable(member) else "attribute"


def signatures():
    """By name: the parameters of what can be called, and a string for anything else."""
    described = {}
    for name, value in _public_objects():
        if inspect.isclass(value):
            described |= {f"{name}.{member}": each for member, each in _members(value)}
        else:
            described[name] = "module" if inspect.ismodule(value) else parameters(value)
    return described


def accepts_old_calls(old, new):
    """Whether only optional parameters were added, and none before an old positional one."""
    if isinstance(old, str) or isinstance(new, str):
        return old == new
    old, new = ([each.split(" ", 2) for each in listed] for listed in (old, new))
    added = {name: (place, *rest) for place, (name, *rest) in enumerate(new)}
    for place, (name, kind, *default) in enumerate(old):
        if name not in added:
            return False
        new_place, new_kind, *new_default = added.pop(name)
        widened = kind.endswith("_ONLY") and new_kind == "POSITIONAL_OR_KEYWORD"
        moved = kind in POSITIONAL and new_place != place
        if moved or (new_kind != kind and not widened) or (default and default != new_default):
            return False
    return all(default or kind.startswith("VAR_") for _, kind, *default in added.values())


class _ParserBuilt(Exception):
    pass


def _parser_for(argv):
    def stop(parser, *_):
        raise _ParserBuilt(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop),
        mock.patch("torch.cuda.is_available", return_value=False),  # --device follows the machine.
    ):
        try:
            main(argv)
        except _ParserBuilt as built:
            return built.args[0]


def _arguments(parser):
    described = {}
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        for name in action.option_strings or [f"positional {positional.index(action)}"]:
            described[name] = {
                "form": f"nargs={action.nargs!r} default={action.default!r}",
                "required": action.required and action.nargs != argparse.REMAINDER,
                "choices": action.choices and list(action.choices),
            }
    return described


def commands():
    """The arguments of each command of `python -m torchops`."""
    (subparsers,) = _parser_for([])._subparsers._group_actions
    parsers = {**subparsers.choices, "run": _parser_for(["run"])}
    return {name: _arguments(parser) for name, parser in parsers.items()}


def broken_arguments(old, new):
    """The arguments of a command that an old command line would trip over."""

    def kept(before, now):
        choices = now["choices"]
        covers = not choices or (before["choices"] and set(before["choices"]) <= set(choices))
        return covers and now["form"] == before["form"] and now["required"] <= before["required"]

    changed = [name for name in old if name not in new or not kept(old[name], new[name])]
    return changed + [name for name in new if name not in old and new[name]["required"]]


def schemas():
    """By the name of the overload."""
    return {
        f"{schema.name}.{schema.overload_name or 'default'}": str(schema)
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("detops::")
        and schema.name.removeprefix("detops::") not in UNPINNED_OPERATORS
    }


def schema_accepts_old_calls(old, new):
    return torch._C.parse_schema(new).is_backward_compatible_with(torch._C.parse_schema(old))
