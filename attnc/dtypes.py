"""Names and sizes of element types. This module imports nothing, so every layer may use it."""

# Each short name, with the one that NumPy, JAX, CuPy and PyTorch use.
LONG_NAMES = {
    "bool": "bool",
    "i8": "int8",
    "u8": "uint8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
}
ELEMENT_BYTES = {
    **dict.fromkeys(("bool", "i8", "u8", "e4m3", "e5m2"), 1),
    **dict.fromkeys(("i16", "f16", "bf16"), 2),
    **dict.fromkeys(("i32", "f32"), 4),
    **dict.fromkeys(("i64", "f64"), 8),
}
# No array has the type e2m1: two of them lie in a u8. Nor has any e8m0, a scale among a cache's bytes.
ELEMENT_BITS = {"e2m1": 4, "e8m0": 8, **{name: 8 * size for name, size in ELEMENT_BYTES.items()}}
# The largest value of each type that is stored with a scale.
LARGEST_QUANTIZED = {"e2m1": 6.0, "e4m3": 448.0, "e5m2": 57344.0}
FLOAT_DTYPES = ("f16", "bf16", "f32", "f64")
OUTPUT_DTYPES = ("bf16", "f16", "f32")

_SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()} | {
    "fp8": "e4m3",
    "float4_e2m1fn_x2": "u8",
    "fp16": "f16",
    "fp32": "f32",
    "fp64": "f64",
    "int": "i64",
    "float": "f64",
}


def dtype_name(dtype: object) -> str:
    """Return the short name of any framework's dtype, or the framework's own name if it has none."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)


# Block-scaled e2m1 values enter a product times this, which lets one multiplication widen and scale them.
NIBBLE_FACTOR = 2.0**-8
