"""Compiles Triton kernels without a device: `python compile_ahead.py FOLDER TARGET`.

FOLDER holds kernels_triton.py and launches.json. The code of each launch is written beside them.
This is a process of its own because the interpreter is switched on for good at import, and it
needs no torch, so that it runs in triton-ascend's environment too.
"""

import importlib
import json
import sys
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from nestc_runtime.core.ascend import retry_crashed_lowering


def specialize(kernel, arguments):
    """What a launch knows: types, constants, and which arguments are multiples of 16."""
    types, constants, aligned = {}, {}, []
    for parameter, argument in zip(kernel.params, arguments, strict=True):
        if parameter.is_constexpr:
            constants[parameter.name] = argument
        elif isinstance(argument, str):
            types[parameter.name] = argument
            aligned += [] if parameter.do_not_specialize else [parameter.num]
        else:
            assert isinstance(argument, float) or parameter.do_not_specialize, parameter.name
            types[parameter.name] = "fp32" if isinstance(argument, float) else "i32"
    return types, constants, aligned


def for_cuda(kernel, arguments, target):
    types, constants, aligned = specialize(kernel, arguments)
    types |= dict.fromkeys(constants, "constexpr")
    attributes = {(place,): [["tt.divisibility", 16]] for place in aligned}
    capability = int(target.removeprefix("sm_"))
    source = ASTSource(kernel, types, constants, attributes)
    options = kernel.fn.__globals__["NVIDIA_OPTIONS"]
    if "HEADS" in constants:
        choose = kernel.fn.__globals__["attention_options"]
        options = choose(kernel, constants["PRECISION"], constants["COLUMNS"])
    built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
    shared = str(built.metadata.shared).encode()
    return {"ptx": built.asm["ptx"].encode(), "cubin": built.asm["cubin"], "shared": shared}


def for_ascend(kernel, arguments, target):
    """Every stage but the last, to a binary, which needs CANN."""
    from triton._C.libtriton import ir

    types, constants, _ = specialize(kernel, arguments)
    backend = make_backend(GPUTarget("npu", target, 0))
    options, context, stages = backend.parse_options({}), ir.context(), {}
    ir.load_dialects(context)
    backend.add_stages(stages, options)
    helpers = backend.get_codegen_implementation(), backend.get_module_map()
    code = ASTSource(kernel, types, constants).make_ir(options, *helpers, context)
    metadata = dict(vars(options))
    ttir = stages["ttir"](code, metadata)
    return {"ttir": str(ttir).encode(), "ttadapter": stages["ttadapter"](ttir, metadata).encode()}


def main(folder, target):
    sys.path.insert(0, str(folder))
    module = importlib.import_module("kernels_triton")
    retry_crashed_lowering()
    build = for_ascend if target.startswith("Ascend") else for_cuda
    for name, (kernel, arguments) in json.loads((folder / "launches.json").read_text()).items():
        print(name, file=sys.stderr)
        for suffix, code in build(getattr(module, kernel), arguments, target).items():
            (folder / f"{name}.{suffix}").write_bytes(code)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
