"""Runs one device op: checks its operands, counts it, runs a CPU kernel on aliases, and records it.

How FP8 scales enter a graph is from Neural Compressor's scale_handler.py and vllm-gaudi's supported_features.md.
"""

import types

import torch

from gaudi_standin import (
    costs,
    execution,
    host_kernels,
    meter,
    op_table,
    operators,
    recipes,
    settings,
    stats,
    weightless,
)
from gaudi_standin.backend import DISPATCH_KEY
from gaudi_standin.dynamo import hide_from_dynamo
from gaudi_standin.execution import state
from gaudi_standin.tensors import (
    allocation_of,
    host_alias,
    layout_of,
    on_device,
    point_at,
    tensors_in,
)

_hpu_library = torch.library.Library("hpu", "DEF")
scale_patching = types.SimpleNamespace(is_on=False)


def check_device(device):
    if device is not None and device.index not in (None, 0):
        raise RuntimeError(f"a process owns one card, which is always hpu:0, not {device}")


def new_tensor(host):
    tensor = on_device(host)
    if state.recording is not None:
        state.recording.created.add(allocation_of(tensor))
    return tensor


class DeviceOp:
    """The device's kernel for `op`. `host_kernel` does the arithmetic, and is the CPU's own by default.

    `cost` is its rule in the sense of costs.py.
    """

    def __init__(self, op, host_kernel=None, cost=None):
        self.op, self.name = op, str(op)
        self.short_name = op._schema.name.partition("::")[2].rstrip("_")
        self.host_kernel = host_kernel or host_kernels.LESS_EXACT.get(self.short_name, op._op)
        arguments = op._schema.arguments
        self.written = [(position, arg.name) for position, arg in enumerate(arguments) if arg.is_write]
        self.cost = cost or costs.rule_for(self.short_name)
        self.first_read = 1 if self.written and self.short_name in costs.OVERWRITES else 0
        self.out_names = {arg.name for arg in arguments if arg.is_write and arg.kwarg_only}
        self.is_random = any(arg.name == "generator" for arg in arguments)
        # torch hands over `x & 3` with a bare 3 in a Tensor argument, but takes that back only for some ops.
        takes_numbers = torch._C._should_allow_numbers_as_tensors(self.short_name)
        self.needs_tensor_at = [
            position
            for position, arg in enumerate(arguments)
            if isinstance(arg.type, torch.TensorType) and not arg.kwarg_only and not takes_numbers
        ]
        is_fp8 = op.namespace == "hpu" and "fp8" in self.name
        self.scales_at = [position for position, arg in enumerate(arguments) if is_fp8 and "scale" in arg.name]
        self.syncs = op_table.sync_rule(self.short_name, op.tags)
        self.falls_back = operators.cpu_fallback_rule(self.short_name) if op.namespace == "aten" else op_table.never
        self.leaves_compiled_graph = op_table.leaves_compiled_graph_rule(self.short_name)

    @hide_from_dynamo
    def __call__(self, *args, **kwargs):
        signature = [self.name]
        host_args = [self._to_host(value, signature) for value in args]
        host_kwargs = {name: self._to_host(value, signature) for name, value in kwargs.items()}
        signature += [_constants_in(args[position]) for position in self.scales_at if position < len(args)]
        targets = self._targets(args, kwargs)
        for target in tensors_in(targets):
            if target.is_cpu:
                raise self._mixed_devices()
            execution.note_write(target, self.name)
        self._count(tuple(signature), args, kwargs)

        for position in self.needs_tensor_at:
            if isinstance(args[position], (int, float)):
                dtype = torch.result_type(next(tensors_in(host_args)), args[position])
                wide = torch.float64 if dtype.is_floating_point else torch.int64
                host_args[position] = torch.tensor(args[position], dtype=wide, device="cpu").to(dtype)
        if settings.WEIGHTLESS:
            result = weightless.run(self.op, host_args, host_kwargs)
            if state.recording is not None:
                state.recording.add(weightless.nothing, (), {}, None, (args, kwargs))
        else:
            result = self._compute(args, kwargs, host_args, host_kwargs, targets)

        if targets:
            _follow_resizes(targets, self._targets(host_args, host_kwargs))
            self._charge(args, kwargs, host_args, targets)
            if result is None:
                return None
            return targets[0] if len(targets) == 1 else tuple(targets)
        result = _to_device(result)
        self._charge(args, kwargs, host_args, result)
        return result

    def _compute(self, args, kwargs, host_args, host_kwargs, targets):
        if self.is_random:
            host_kwargs["generator"] = host_kernels.generator
        kernel = self.host_kernel
        if self.short_name in host_kernels.MOVES_BYTES and args[0].dtype in host_kernels.FLOAT8:
            kernel = host_kernels.through_bytes(kernel, self.short_name, args[0].dtype)
        elif self.short_name in host_kernels.PRODUCTS and not targets and host_kernels.is_worth_widening(args):
            kernel = host_kernels.through_float32(kernel)
        elif self.short_name in ("matmul", "bmm") and host_kernels.asks_for_float32(args, kwargs):
            kernel = host_kernels.into_float32(kernel)
        result = kernel(*host_args, **host_kwargs)
        if settings.INTEGERS_ARE_32_BIT:
            kernel = self._hold_to_int32(kernel, args, result)
        if state.recording is not None:
            state.recording.add(kernel, host_args, host_kwargs, None if targets else result, (args, kwargs))
        return result

    def _charge(self, args, kwargs, host_args, outputs):
        read = [*args[self.first_read :], *(value for name, value in kwargs.items() if name not in self.out_names)]
        inputs = [tensor for tensor in tensors_in(read) if not tensor.is_cpu]
        call = costs.Call(args, inputs, list(tensors_in(outputs)))
        cost = self.cost(call)
        meter.charge(self.short_name, call, cost)
        if cost.by_values is not None:
            charge = (self.short_name, cost.by_values, host_args)
            meter.charge_by_values(*charge)
            if state.recording is not None:
                state.recording.add(meter.charge_by_values, charge, {}, None, ())

    def _targets(self, args, kwargs):
        return [args[position] if position < len(args) else kwargs[name] for position, name in self.written]

    def _mixed_devices(self):
        return RuntimeError(f"Expected all tensors to be on the same device, but found hpu:0 and cpu in {self.name}")

    def _to_host(self, value, signature):
        if isinstance(value, torch.Tensor):
            if value.is_cpu:
                if value.dim():
                    raise self._mixed_devices()
                return value.clone()  # so that a graph freezes it
            layout = layout_of(value)
            signature.append((value.dtype, layout))
            return host_alias(value, layout)
        if isinstance(value, (list, tuple)):
            return [self._to_host(item, signature) for item in value]
        if isinstance(value, torch.device):
            check_device(value)
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"{self.name}: expected a generator on hpu, but found one on {value.device}")
        if not isinstance(value, float):  # floats are inputs of a compiled graph, not part of it
            signature.append(value)
        return value

    def _count(self, signature, args, kwargs):
        if self.short_name in op_table.ONLY_IN_GRAPHS and not settings.LAZY and state.compiled_options is None:
            raise RuntimeError(f"{self.name} is not supported in eager mode")
        if self.falls_back(args, kwargs):
            execution.fall_back_to_cpu(self.name)
            return
        if self.short_name != "_local_scalar_dense":  # .item() only reads
            stats.counts["ops"] += 1
            if state.compiled_options is None:
                recipes.add_op(signature)
            elif self.leaves_compiled_graph(args, kwargs):
                if not state.compiled_options["use_eager_fallback"]:
                    raise AssertionError(f"{self.name} would run eagerly, and use_eager_fallback is off")
                recipes.add_op(signature)
        if self.syncs(args, kwargs):
            execution.wait_for_device(self.name)

    def _hold_to_int32(self, kernel, args, result):
        numbers = [value for value in args if type(value) is int]
        if numbers and any(tensor.dtype is torch.int64 for tensor in tensors_in(args)):
            host_kernels.refuse_beyond_int32(numbers, self.name)
        if any(tensor.dtype is torch.int64 for tensor in tensors_in(result)):
            host_kernels.check_int32_range(result, self.name)
            return host_kernels.within_int32(kernel, self.name)
        return kernel


def _constants_in(scale):
    """An FP8 scale on the host is compiled into the graph, unless it is a tensor and scale patching is on."""
    if isinstance(scale, list):
        return tuple(map(_constants_in, scale))
    if isinstance(scale, torch.Tensor):
        return scale.item() if scale.is_cpu and not scale_patching.is_on else None
    return scale


def _to_device(result):
    if isinstance(result, torch.Tensor):
        return new_tensor(result)
    if isinstance(result, (list, tuple)):
        return type(result)(_to_device(item) for item in result)
    return result


def _follow_resizes(targets, aliases):
    for target, alias in zip(tensors_in(targets), tensors_in(aliases), strict=True):
        if target.shape != alias.shape:
            point_at(target, alias)
            if state.recording is not None:
                state.recording.created.add(allocation_of(target))


def define_op(schema, host_kernel, fake_kernel, *, cost):
    """Add a fused op to torch.ops.hpu. It has no CPU kernel, counts as one op, and is opaque to dynamo.

    `cost` says what the real op must read, write and compute: a function from a `costs.Call` to a `costs.Cost`.
    """
    _hpu_library.define(schema)
    name = schema.partition("(")[0]
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.hpu, packet), overload or "default")
    _hpu_library.impl(name, DeviceOp(op, host_kernel, cost), DISPATCH_KEY)
    _hpu_library.impl(name, fake_kernel, "Meta")
    _hpu_library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # inference only
    return op
