"""Holds the stand-in to gaudi-api.json, the signatures of the real bridge."""

import functools
import inspect
import json
from pathlib import Path

import habana_frameworks.torch
import torch
from habana_frameworks.torch import hpu
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from habana_frameworks.torch.utils.internal import is_lazy
from pytest import raises

API = json.loads((Path(__file__).parents[1] / "gaudi-api.json").read_text())
LAZY_ONLY = {"wrap_in_hpu_graph", "wrap_in_hpu_graph_func", "graph", "HPUGraph", "make_graphed_callables"}
ADDED_LATER = {"habana_frameworks.torch.hpex.kernels.FusedSDPA.apply": ["window_size", "sink"]}


def resolve(name):
    root, *path = name.split(".")
    return functools.reduce(getattr, path, {"torch": torch, "habana_frameworks": habana_frameworks}[root])


def case_functions_match():
    for name, entry in API.items():
        if name.startswith("torch.ops") or (LAZY_ONLY.intersection(name.split(".")) and not is_lazy()):
            continue
        parameters = dict(inspect.signature(resolve(name)).parameters)
        parameters.pop("self", None)
        for later in ADDED_LATER.get(name, ()):
            del parameters[later]
        actual = [
            (item.name, None if item.default is item.empty else repr(item.default), item.kind.name.lower())
            for item in parameters.values()
        ]
        expected = [
            (item["name"], item["default"], "positional_only" if entry["positional_only_call"] else item["kind"])
            for item in entry["parameters"]
        ]
        assert actual == expected, name


def case_op_schemas_match():
    for name, entry in API.items():
        if name.startswith("torch.ops"):
            op = resolve(name)
            arguments = getattr(op, "default", op)._schema.arguments
            actual = [(arg.name, repr(arg.default_value) if arg.has_default_value() else None) for arg in arguments]
            assert actual == [(item["name"], item["default"]) for item in entry["parameters"]], name


def case_graph_names_exist_only_in_lazy_mode():
    assert LAZY_ONLY.intersection(dir(hpu)) == (LAZY_ONLY if is_lazy() else set())


def case_cuda_habits_are_refused():
    x = torch.ones(1, 1, 4, device="hpu")
    with raises(TypeError):
        FusedRMSNorm.apply(x, x[0, 0], eps=1e-6)
    with raises(TypeError):
        hpu.synchronize(x.device)
    with raises(AttributeError):
        hpu.empty_cache()
