"""Import this before torch, to give it the stand-in as its one "cuda" device."""

import contextlib
import ctypes
import os
import time
import types
import warnings

# torch decides which devices it has while it is imported.
library = ctypes.CDLL(os.environ["STANDIN_LIBRARY"], ctypes.RTLD_GLOBAL)

import torch  # noqa: E402

# An event completes this long after it was recorded, or when the job waits for the device.
LAG_SECONDS = 0.02
TOTAL_BYTES = 8 << 30
_CYCLES_PER_SECOND = 2e9


class _Shared(ctypes.Structure):
    _counts = "allocated peak capacity waits refuses_waits pinned_allocations copies is_capturing"
    _fields_ = (
        *((name, ctypes.c_int64) for name in _counts.split()),
        ("finish_collectives", ctypes.c_void_p),
    )


shared = _Shared.in_dll(library, "standin")
library.standin_finish_copies.argtypes = [ctypes.c_int64]
library.standin_resize.argtypes = [ctypes.c_void_p, ctypes.c_int64]
library.standin_replay.argtypes = [ctypes.c_void_p]
library.standin_begin_capture.restype = ctypes.c_void_p

state = types.SimpleNamespace(busy_until=0.0, seed=0, error=None)


def synchronize(*_):
    torch.empty((), device="cuda").item()
    state.busy_until = 0.0


def _sleep(cycles):
    state.busy_until = time.monotonic() + cycles / _CYCLES_PER_SECOND


class Event:
    def __init__(self, *args, **kwargs):
        self._pid = os.getpid()
        self.record()

    def __del__(self, getpid=os.getpid, abort=os.abort):
        if getpid() != self._pid:
            abort()  # as CUDA does in a forked child

    def record(self, stream=None):
        self._due = max(time.monotonic(), state.busy_until) + LAG_SECONDS
        self._waits, self._copies = shared.waits, shared.copies

    def query(self):
        if shared.is_capturing or state.error:
            raise RuntimeError(state.error or "CUDA error: operation not permitted when capturing")
        is_complete = time.monotonic() > self._due or shared.waits > self._waits
        if is_complete:
            library.standin_finish_copies(self._copies)
        return is_complete

    def wait(self, stream=None):
        pass

    synchronize = synchronize


class Stream(contextlib.nullcontext):
    device = torch.device("cuda", 0)

    def __init__(self, *args, **kwargs):
        super().__init__()

    def record_event(self, event=None):
        return Event()

    def wait_stream(self, other):
        pass

    wait_event = wait_stream
    synchronize = synchronize


class _Graph:
    """The methods of CUDAGraph's base class. Unlike CUDA's, a capture also runs its kernels."""

    def __new__(cls, keep_graph=False):
        return object.__new__(cls)

    def __init__(self, keep_graph=False):
        pass

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._kernels = library.standin_begin_capture()

    def capture_end(self):
        library.standin_end_capture()

    def replay(self):
        library.standin_replay(self._kernels)


def _memory_stats(device):
    allocated = {"current": shared.allocated, "peak": shared.peak}
    reserved = dict.fromkeys(allocated, shared.peak)  # freed blocks stay cached
    return {"allocated_bytes": {"all": allocated}, "reserved_bytes": {"all": reserved}}


def _resize_storage(storage, size, resize=torch.UntypedStorage.resize_):
    if not storage.is_cuda:
        return resize(storage, size)
    library.standin_resize(storage._cdata, size)
    return storage


def _clone_storage(storage, clone=torch.UntypedStorage.clone):
    return _copy_to_device(storage) if storage.is_cuda else clone(storage)


def _load_storage(storage, location):
    return _copy_to_device(storage) if location.startswith("cuda") else None


def _copy_to_device(storage):
    copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cuda").untyped_storage()
    ctypes.memmove(copy.data_ptr(), storage.data_ptr(), storage.nbytes())
    return copy


def _get_rng_state(device=None):
    """Kernels draw from the CPU's generator, so its state stands for the device's."""
    seed = torch.tensor([state.seed], dtype=torch.uint64, device="cpu").view(torch.uint8)
    return torch.cat([seed, torch.get_rng_state()])


def _lazy_init():
    torch.cuda._initialized = True


def _returning(value=None):
    return lambda *args, **kwargs: value  # dynamo wants each function to be an object of its own


_properties = types.SimpleNamespace(
    total_memory=TOTAL_BYTES, major=8, minor=0, name="stand-in", multi_processor_count=108
)
for name in ("__new__", "__init__", "capture_begin", "capture_end", "replay"):
    setattr(torch._C._CUDAGraph, name, vars(_Graph)[name])
torch.UntypedStorage.resize_, torch.UntypedStorage.clone = _resize_storage, _clone_storage
torch.Tensor.record_stream = _returning()
torch.serialization.register_package(0, _returning(), _load_storage)
# The CPU's kernel for a reduced loss resizes an output that the fallback has given it.
warnings.filterwarnings("ignore", "An output with one or more elements was resized")
torch.cuda.memory._lazy_init = _lazy_init
vars(torch._C).update(
    _cuda_memoryStats=_memory_stats,
    _cuda_getAllocatorBackend=_returning("native"),
    _cuda_resetPeakMemoryStats=lambda device: setattr(shared, "peak", shared.allocated),
    _cuda_getDevice=_returning(0),
    _cuda_setDevice=_returning(),
    _cuda_emptyCache=_returning(),
    _host_emptyCache=_returning(),
)
torch.cuda.graphs.graph_pool_handle = _returning((0, 1))
vars(torch.cuda).update(
    _lazy_init=_lazy_init,
    _lazy_call=_returning(),
    _exchange_device=_returning(0),
    _maybe_exchange_device=_returning(0),
    _sleep=_sleep,
    is_available=_returning(True),
    device_count=_returning(1),
    is_bf16_supported=_returning(True),
    is_current_stream_capturing=lambda: bool(shared.is_capturing),
    get_device_properties=_returning(_properties),
    mem_get_info=lambda device=None: (TOTAL_BYTES - shared.allocated, TOTAL_BYTES),
    set_per_process_memory_fraction=lambda share, device=None: setattr(
        shared, "capacity", int(share * TOTAL_BYTES)
    ),
    set_sync_debug_mode=lambda mode: setattr(shared, "refuses_waits", mode == "error"),
    manual_seed=lambda seed: setattr(state, "seed", seed),
    manual_seed_all=lambda seed: setattr(state, "seed", seed),
    get_rng_state=_get_rng_state,
    set_rng_state=lambda saved, device=None: torch.set_rng_state(saved[8:].clone()),
    synchronize=synchronize,
    Event=Event,
    Stream=Stream,
    current_stream=_returning(Stream()),
    default_stream=_returning(Stream()),
    stream=_returning(contextlib.nullcontext()),
)
