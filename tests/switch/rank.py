"""What the tests' programs do under the switch, through ctypes."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

UNIT = 2 << 20
INVALID_VALUE, OUT_OF_MEMORY, NOT_PERMITTED, NOT_SUPPORTED = 1, 2, 800, 801
POOL_FIELDS = "slots in_use peak objects made emptied abandoned_slots abandoned_objects"

cuda = ctypes.CDLL("libcuda.so.1")
nvml = ctypes.CDLL("libnvidia-ml.so.1")
caller = ctypes.CDLL("tests/switch/libcaller.so")
assert cuda.cuInit(0) == 0


def words(arguments):
    return [c_uint64(each) if isinstance(each, int) else each for each in arguments]


def program(function, *arguments):
    return function(*words(arguments))


def nccl(function, *arguments):
    return caller.call(function, *words((*arguments, *[0] * (6 - len(arguments)))))


def look_up(name, version=13000, per_thread=False):
    """As the CUDA runtime does."""
    address = c_void_p()
    flags = 2 if per_thread else 0
    assert program(cuda.cuGetProcAddress_v2, name.encode(), byref(address), version, flags, 0) == 0
    return ctypes.CFUNCTYPE(c_int)(address.value)


def output(kind, function, *arguments, by=program):
    """The first argument of a call that must succeed."""
    value = kind()
    assert by(function, byref(value), *arguments) == 0
    return getattr(value, "value", value)


def pool():
    counts = (c_int * 8)()
    cuda.cohortSwitchReadPool(counts)
    return dict(zip(POOL_FIELDS.split(), counts, strict=True))


def properties(devices=2, size=2 * UNIT, handle_types=1):
    return (c_uint64 * 4)(devices, size, handle_types, 0)


def create(added=2, by=program):
    handle = output(c_uint64, cuda.cuMulticastCreate, properties(), by=by)
    for _ in range(added):
        assert by(cuda.cuMulticastAddDevice, handle, 0) == 0
    return handle


def bind(handle, offset=0, size=UNIT, by=program):
    return by(cuda.cuMulticastBindMem, handle, offset, 0, 0, size, 0)


def bound(by=program):
    handle = create(by=by)
    assert bind(handle, by=by) == 0
    return handle


def release(handle):
    return program(cuda.cuMemRelease, handle)


def mapped(handle, by=program):
    address = output(c_uint64, cuda.cuMemAddressReserve, UNIT, 0, 0, 0)
    assert by(cuda.cuMemMap, address, UNIT, 0, handle, 0) == 0
    return address


def exported(handle):
    return output(c_int, cuda.cuMemExportToShareableHandle, handle, 1, 0)


def imported(descriptor):
    return output(c_uint64, cuda.cuMemImportFromShareableHandle, descriptor, 1)


def bus_id(by=program):
    text = ctypes.create_string_buffer(16)
    assert by(look_up("cuDeviceGetPCIBusId"), text, 16, 0) == 0
    return text.value.decode()


def uuid(function, by=program):
    return bytes(output(ctypes.c_ubyte * 16, function, 0, by=by))


def ways_to_launch(name, argument=0):
    """Every symbol that takes a kernel, with the lookup that gives it and its arguments."""
    kernel = ctypes.create_string_buffer(name.encode())
    parameter = (c_uint64 * 2)(0, argument)
    parameters = (c_void_p * 1)(ctypes.addressof(parameter))
    function, pointers = ctypes.addressof(kernel), ctypes.addressof(parameters)
    node = (c_uint64 * 9)(function, 0, 0, 0, 0, pointers)
    any_node = (c_uint64 * 32)(0, 0, *node)
    multi_device = (c_uint64 * 7)(function, 0, 0, 0, 0, 0, pointers)
    shape = [1, 1, 1, 1, 1, 1, 0, 0]
    ways = {}
    for symbol, arguments in {
        "cuLaunchKernel": [kernel, *shape, parameters, 0],
        "cuLaunchKernelEx": [0, kernel, parameters, 0],
        "cuLaunchCooperativeKernel": [kernel, *shape, parameters],
    }.items():
        ways[symbol] = (symbol, 13000, False), arguments
        ways[symbol + "_ptsz"] = (symbol, 13000, True), arguments
    for symbol, arguments in {
        "cuGraphAddKernelNode": [0, 0, 0, 0, node],
        "cuGraphKernelNodeSetParams": [0, node],
        "cuGraphExecKernelNodeSetParams": [0, 0, node],
    }.items():
        ways[symbol] = (symbol, 11000, False), arguments
        ways[symbol + "_v2"] = (symbol, 12000, True), arguments
    ways["cuGraphAddNode_v2"] = ("cuGraphAddNode", 12030, False), [0, 0, 0, 0, 0, any_node]
    for symbol, arguments in {
        "cuGraphAddNode": [0, 0, 0, 0, any_node],
        "cuGraphNodeSetParams": [0, any_node],
        "cuGraphExecNodeSetParams": [0, 0, any_node],
        "cuLaunchCooperativeKernelMultiDevice": [multi_device, 1, 0],
        "cuLaunch": [kernel],
        "cuLaunchGrid": [kernel, 1, 1],
        "cuLaunchGridAsync": [kernel, 1, 1, 0],
    }.items():
        ways[symbol] = (symbol, 12020, False), arguments
    yield from ways.items()  # This keeps the buffers alive.


def reached():
    """The launch that has got through to tests/switch/driver.cc."""
    cuda.takeReached.restype = c_char_p
    return cuda.takeReached().decode()


def fate(symbol, function, arguments):
    seen = program(function, *arguments), reached()
    return {(0, symbol): "ran", (0, ""): "skipped", (NOT_PERMITTED, ""): "refused"}[seen]


def fates(name, argument=0):
    """What becomes of a kernel on every route: the symbols, by their fate."""
    found = {}
    for symbol, (lookup, arguments) in ways_to_launch(name, argument):
        for function in (cuda[symbol], look_up(*lookup)):
            found.setdefault(fate(symbol, function, arguments), set()).add(symbol)
    return found


def launch_packed(name, argument):
    """With the parameters in one buffer."""
    buffer, size = (c_uint64 * 3)(0, 0, argument), c_size_t(24)
    extra = (c_uint64 * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
    return fate("cuLaunchKernelEx", cuda.cuLaunchKernelEx, [0, name.encode(), 0, extra])


def launch_graph():
    return fate("cuGraphLaunch_ptsz", look_up("cuGraphLaunch", per_thread=True), [0, 0])


def retain_context():
    return output(c_uint64, cuda.cuDevicePrimaryCtxRetain, 0)


def idle_code(name):
    """For a real GPU: a kernel that takes one address and does nothing."""
    head = ".version 8.0\n.target sm_90\n.address_size 64\n"
    return (head + f".visible .entry {name}(.param .u64 unused) {{ ret; }}\n").encode()


def idle_function(name):
    module = output(c_uint64, cuda.cuModuleLoadData, idle_code(name))
    return output(c_uint64, cuda.cuModuleGetFunction, module, name.encode())


def idle_kernel(name):
    library = output(c_uint64, cuda.cuLibraryLoadData, idle_code(name), 0, 0, 0, 0, 0, 0)
    return output(c_uint64, cuda.cuLibraryGetKernel, library, name.encode())


def launch_with(kernel, address):
    parameter = c_uint64(address)
    parameters = (c_void_p * 1)(ctypes.addressof(parameter))
    return program(cuda.cuLaunchKernel, kernel, 1, 1, 1, 1, 1, 1, 0, 0, parameters, 0)
