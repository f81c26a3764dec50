"""What the tests change in Triton's interpreter: corrections, and work that it does in vain."""

import dataclasses

import torch
from triton.language import core
from triton.runtime import interpreter


def install(monkeypatch):
    round_fp8_as_a_gpu_does(monkeypatch)
    type_comparisons_as_booleans(monkeypatch)
    loop_up_to_scalars(monkeypatch)
    patch_the_language_once_a_launch(monkeypatch)
    remember_types(monkeypatch)
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # The checks for overflow would be computed, and never asserted.
        unchecked = dataclasses.replace(builder.options, sanitize_overflow=False)
        monkeypatch.setattr(builder, "options", unchecked)


def round_fp8_as_a_gpu_does(monkeypatch):
    """The interpreter drops the carry when it rounds up to a power of two, and loses NaN."""
    convert = interpreter._convert_float

    def corrected(values, source, target, mode):
        if (source.name, target.name) == ("fp8e4nv", "fp16"):  # As a matmul does.
            return torch.tensor(values).view(torch.float8_e4m3fn).half().numpy().view("uint16")
        if (source.name, target.name) != ("fp32", "fp8e4nv"):
            return convert(values, source, target, mode)
        saturated = torch.tensor(values).clamp(-448, 448)
        return saturated.to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", corrected)


def type_comparisons_as_booleans(monkeypatch):
    """The interpreter broadcasts `n == 0` as an integer, and Triton 3.9's refuses such a mask."""
    operate = interpreter.InterpreterBuilder.binary_op

    def corrected(builder, *arguments):
        result = operate(builder, *arguments)
        if result.data.dtype == bool:
            result.dtype = core.int1
        return result

    monkeypatch.setattr(interpreter.InterpreterBuilder, "binary_op", corrected)


def loop_up_to_scalars(monkeypatch):
    """The interpreter's scalars have a dimension, which NumPy no longer turns into an index."""
    patch = interpreter._patch_lang_tensor

    def corrected(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", corrected)


def patch_the_language_once_a_launch(monkeypatch):
    """The interpreter would patch it again whenever a program calls a function."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


def remember_types(monkeypatch):
    """Each operation would work out its result's NumPy type, and the type of its shape."""
    numpy_type, tuple_type = interpreter._get_np_dtype, core._type_for_tuple_values
    numpy_types, shape_types = {}, {}

    def known_numpy_type(dtype):
        if (name := dtype.scalar.name) not in numpy_types:
            numpy_types[name] = numpy_type(dtype)
        return numpy_types[name]

    def known_tuple_type(values, fields=None):
        sizes = tuple([v.value if type(v) is core.constexpr else v for v in values])
        if fields is not None or any(type(size) is not int for size in sizes):
            return tuple_type(values, fields)
        if sizes not in shape_types:
            shape_types[sizes] = tuple_type(values)
        return shape_types[sizes]

    monkeypatch.setattr(interpreter, "_get_np_dtype", known_numpy_type)
    monkeypatch.setattr(core, "_type_for_tuple_values", known_tuple_type)
