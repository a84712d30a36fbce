// Registers host memory as the "cuda" device of a CPU-only torch. Kernels are the CPU's, and run at
// once. Only what the host can observe is late: copies into pinned memory, and collectives.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_local_scalar_dense.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>

// device.py reads and sets these through ctypes.
extern "C" {
struct {
    std::atomic<int64_t> allocated, peak, capacity{int64_t(8) << 30};
    std::atomic<int64_t> waits, refuses_waits, pinned_allocations, copies, is_capturing;
    void (*finish_collectives)(); // set while any is pending
} standin;
void standin_finish_copies(int64_t count);
}

namespace
{
const c10::Device DEVICE(c10::kCUDA, 0);
const c10::DispatchKeySet KEYS(c10::DispatchKey::CUDA);
constexpr int64_t HEADER = 64, BLOCK = 512; // the caching allocator rounds to this too

std::string mebibytes(int64_t bytes) { return std::to_string(bytes / double(1 << 20)) + " MiB"; }

// It never fragments, so all that it has reserved is allocated when it refuses.
struct DeviceAllocator final : c10::Allocator {
    static void release(void *block)
    {
        standin.allocated -= *static_cast<int64_t *>(block);
        free(block);
    }
    c10::DataPtr allocate(size_t size) override
    {
        if (!size)
            return {nullptr, DEVICE};
        int64_t rounded = (size + BLOCK - 1) / BLOCK * BLOCK, used = standin.allocated;
        TORCH_CHECK_WITH(OutOfMemoryError, used + rounded <= standin.capacity,
                         "CUDA out of memory. Tried to allocate ", mebibytes(rounded),
                         ". Of the allocated memory ", mebibytes(used),
                         " is allocated by PyTorch, and 0 bytes is reserved by PyTorch but "
                         "unallocated.");
        auto *block = static_cast<char *>(aligned_alloc(HEADER, rounded + HEADER));
        *reinterpret_cast<int64_t *>(block) = rounded;
        standin.peak = std::max(standin.peak.load(), standin.allocated += rounded);
        return {block + HEADER, block, release, DEVICE};
    }
    void copy_data(void *to, const void *from, size_t size) const override
    {
        memcpy(to, from, size);
    }
} device_allocator;

std::recursive_mutex mutex;
auto &pinned = *new std::map<const char *, size_t>; // never destroyed, since tensors outlive it

struct PinnedAllocator final : c10::Allocator {
    static void release(void *block)
    {
        std::lock_guard lock(mutex);
        pinned.erase(static_cast<char *>(block));
        free(block);
    }
    c10::DataPtr allocate(size_t size) override
    {
        std::lock_guard lock(mutex);
        auto *block = static_cast<char *>(calloc(size + 1, 1));
        pinned[block] = size;
        standin.pinned_allocations++;
        return {block, block, release, c10::kCPU};
    }
    void copy_data(void *to, const void *from, size_t size) const override
    {
        memcpy(to, from, size);
    }
} pinned_allocator;

bool is_pinned(const void *address)
{
    std::lock_guard lock(mutex);
    auto block = pinned.upper_bound(static_cast<const char *>(address));
    return block != pinned.begin() && (--block, address <= block->first + block->second);
}

// One device, so autograd starts one device thread. The events that are late are in device.py.
struct Guard final : c10::impl::DeviceGuardImplInterface {
    using Stream = c10::Stream;
    c10::DeviceType type() const override { return c10::kCUDA; }
    c10::Device exchangeDevice(c10::Device) const override { return DEVICE; }
    c10::Device getDevice() const override { return DEVICE; }
    void setDevice(c10::Device) const override {}
    void uncheckedSetDevice(c10::Device) const noexcept override {}
    Stream getStream(c10::Device) const override { return Stream(Stream::DEFAULT, DEVICE); }
    Stream getDefaultStream(c10::Device d) const override { return getStream(d); }
    Stream getNewStream(c10::Device d, int) const override { return getStream(d); }
    Stream getStreamFromGlobalPool(c10::Device d, bool) const override { return getStream(d); }
    Stream exchangeStream(Stream stream) const override { return stream; }
    c10::DeviceIndex deviceCount() const noexcept override { return 1; }
    void record(void **, const Stream &, c10::DeviceIndex, c10::EventFlag) const override {}
    void block(void *, const Stream &) const override {}
    bool queryEvent(void *) const override { return true; }
    bool queryStream(const Stream &) const override { return true; }
    void synchronizeStream(const Stream &) const override { standin_finish_copies(INT64_MAX); }
    void synchronizeEvent(void *) const override { standin_finish_copies(INT64_MAX); }
    void synchronizeDevice(c10::DeviceIndex) const override { standin_finish_copies(INT64_MAX); }
};

// Returns a tensor over the same memory, with no history and a version counter of its own.
at::Tensor on_host(const at::Tensor &t)
{
    auto keep_alive = [storage = t.storage()](void *) {};
    return at::from_blob(t.data_ptr(), t.sizes(), t.strides(), keep_alive,
                         t.options().device(at::kCPU).requires_grad(false));
}

void copy_now(const at::Tensor &to, const at::Tensor &from)
{
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    if (to.numel())
        on_host(to).copy_(on_host(from));
}

// Kernels

// The copies that the fallback makes are its own business, and no kernels of the job.
thread_local bool in_fallback = false;

using Graph = std::vector<std::function<void()>>;
Graph *captured = nullptr;

struct LateCopy {
    int64_t number;
    at::Tensor to, values;
};
auto &late_copies = *new std::deque<LateCopy>;

void begin_kernel()
{
    if (!in_fallback && standin.finish_collectives)
        standin.finish_collectives();
}

void wait_for_device()
{
    TORCH_CHECK(!standin.refuses_waits, "called a synchronizing CUDA operation");
    TORCH_CHECK(!standin.is_capturing, "CUDA error: operation not permitted when capturing");
    standin.waits++;
    standin_finish_copies(INT64_MAX);
}

at::Tensor &copy_(at::Tensor &to, const at::Tensor &from, bool non_blocking)
{
    begin_kernel();
    bool is_download = !in_fallback && from.is_cuda() && to.is_cpu();
    if (is_download && non_blocking && is_pinned(to.data_ptr())) {
        TORCH_CHECK(!standin.is_capturing, "a copy to the host was captured");
        std::lock_guard lock(mutex);
        late_copies.push_back({++standin.copies, on_host(to), on_host(from).clone()});
        return to;
    }
    if (is_download)
        wait_for_device();
    if (captured && !in_fallback && to.numel())
        captured->push_back([to = on_host(to), from = on_host(from)] { copy_now(to, from); });
    copy_now(to, from);
    return to;
}

at::Scalar item(const at::Tensor &t)
{
    begin_kernel();
    if (!in_fallback)
        wait_for_device();
    return at::_local_scalar_dense(on_host(t));
}

torch::jit::Stack on_host(c10::ArrayRef<c10::IValue> values)
{
    torch::jit::Stack hosted;
    for (const auto &value : values) {
        if (value.isTensor() && value.toTensor().defined()) {
            hosted.push_back(on_host(value.toTensor()));
        } else if (value.isTensorList()) {
            auto tensors = value.toTensorVector();
            for (auto &tensor : tensors)
                tensor = on_host(tensor);
            hosted.push_back(tensors);
        } else {
            hosted.push_back(value);
        }
    }
    return hosted;
}

// Runs a captured op again on the same memory, and puts its results where they were.
void run_again(c10::OperatorHandle op, torch::jit::Stack stack, const torch::jit::Stack &results)
{
    // A kernel may resize its output, which it cannot do to borrowed memory.
    for (size_t i = 0; i < stack.size(); i++)
        if (op.schema().arguments()[i].is_out() && stack[i].isTensor())
            stack[i] = stack[i].toTensor().clone();
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    for (size_t i = 0; i < results.size(); i++) {
        if (results[i].isTensor() && results[i].toTensor().defined())
            copy_now(results[i].toTensor(), stack[i].toTensor());
        for (size_t j = 0; results[i].isTensorList() && j < results[i].toListRef().size(); j++)
            copy_now(results[i].toTensorVector()[j], stack[i].toTensorVector()[j]);
    }
}

void fallback(const c10::OperatorHandle &op, torch::jit::Stack *stack)
{
    begin_kernel();
    c10::impl::ExcludeDispatchKeyGuard quiet(c10::DispatchKey::ADInplaceOrView);
    bool is_captured = captured && !in_fallback;
    torch::jit::Stack arguments;
    if (is_captured)
        arguments = on_host(torch::jit::last(*stack, op.schema().arguments().size()));
    struct Entered {
        bool was_inside = std::exchange(in_fallback, true);
        ~Entered() { in_fallback = was_inside; }
    } entered;
    at::native::cpu_fallback(op, stack);
    if (is_captured) {
        auto results = on_host(torch::jit::last(*stack, op.schema().returns().size()));
        captured->push_back([=] { run_again(op, arguments, results); });
    }
}

// Tensors and their storages

void resize_storage(c10::StorageImpl *storage, size_t size)
{
    auto data = device_allocator.allocate(size);
    if (size && storage->nbytes())
        memcpy(data.get(), storage->data(), std::min(size, storage->nbytes()));
    storage->set_data_ptr_noswap(std::move(data));
    storage->set_nbytes(size);
}

const at::Tensor &resize_(const at::Tensor &t, at::IntArrayRef size, std::optional<at::MemoryFormat>)
{
    if (t.sizes() != size)
        t.unsafeGetTensorImpl()->set_sizes_contiguous(size);
    size_t needed =
        at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
    if (needed > t.storage().nbytes())
        resize_storage(t.storage().unsafeGetStorageImpl(), needed);
    return t;
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>,
                 std::optional<at::MemoryFormat> format)
{
    return at::detail::empty_generic(size, &device_allocator, KEYS, c10::dtype_or_default(dtype),
                                     format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device>, std::optional<bool>)
{
    return at::detail::empty_strided_generic(size, stride, &device_allocator, KEYS,
                                             c10::dtype_or_default(dtype));
}

at::Tensor copy_back(const at::Tensor &from, const at::Tensor &to)
{
    if (to.is_cuda())
        resize_(to, from.sizes(), std::nullopt);
    copy_now(to, from);
    return to;
}

at::Tensor &set_(at::Tensor &t, at::Storage storage, int64_t offset, at::IntArrayRef size,
                 at::IntArrayRef stride)
{
    auto *impl = t.unsafeGetTensorImpl();
    impl->set_storage_keep_dtype(std::move(storage));
    stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
    impl->set_storage_offset(offset);
    return t;
}

// On CUDA, nn.LSTM and nn.LSTMCell call this. Its third result is for a fused backward.
std::tuple<at::Tensor, at::Tensor, at::Tensor>
lstm_cell(const at::Tensor &input, const at::Tensor &hidden, const at::Tensor &cell,
          const std::optional<at::Tensor> &input_bias, const std::optional<at::Tensor> &hidden_bias)
{
    auto sum = input.add(hidden);
    if (input_bias && input_bias->defined())
        sum = sum.add(*input_bias).add(*hidden_bias);
    auto gates = sum.chunk(4, 1);
    auto next = gates[1].sigmoid().mul(cell).add(gates[0].sigmoid().mul(gates[2].tanh()));
    return {gates[3].sigmoid().mul(next.tanh()), next, sum};
}
} // namespace

namespace at
{
struct CUDAHooks final : CUDAHooksInterface {
    CUDAHooks(CUDAHooksArgs) {}
    void init() const override {}
    bool hasCUDA() const override { return true; }
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    DeviceIndex deviceCount() const override { return 1; }
    DeviceIndex getCurrentDevice() const override { return 0; }
    DeviceIndex current_device() const override { return 0; }
    Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
    int getNumGPUs() const override { return 1; }
    bool isPinnedPtr(const void *address) const override { return ::is_pinned(address); }
    Allocator *getPinnedMemoryAllocator() const override { return &pinned_allocator; }
    Allocator *getCUDADeviceAllocator() const override { return &device_allocator; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
} // namespace at

namespace c10d
{
// DistributedDataParallel wants a timer for the device.
struct NoTimer final : Timer {
    explicit NoTimer(c10::Device) {}
    std::optional<int64_t> measureDifference(Event, Event) override { return 0; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, NoTimer)
} // namespace c10d

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(c10::kCUDA, &device_allocator)

TORCH_LIBRARY_IMPL(_, CUDA, m)
{
    m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, m)
{
    m.impl("empty.memory_format", empty);
    m.impl("empty_strided", empty_strided);
    m.impl("copy_", copy_);
    m.impl("resize_", resize_);
    m.impl("_copy_from_and_resize", copy_back);
    m.impl("_local_scalar_dense", item);
    m.impl("as_strided", at::native::as_strided_tensorimpl);
    m.impl("view", at::native::view);
    m.impl("unfold", at::native::unfold);
    m.impl("_reshape_alias", at::native::_reshape_alias);
    m.impl("set_.source_Storage",
           static_cast<at::Tensor &(*)(at::Tensor &, at::Storage)>(at::native::set_));
    m.impl("set_.source_Tensor", at::native::set_tensor_);
    m.impl("set_.source_Storage_storage_offset", set_);
}

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, m) { m.impl("_thnn_fused_lstm_cell", lstm_cell); }

extern "C" {
// Lands the copies to the host, up to the one with this number.
void standin_finish_copies(int64_t count)
{
    std::lock_guard lock(mutex);
    for (; !late_copies.empty() && late_copies.front().number <= count; late_copies.pop_front())
        copy_now(late_copies.front().to, late_copies.front().values);
}

void standin_resize(c10::StorageImpl *storage, int64_t size) { resize_storage(storage, size); }

Graph *standin_begin_capture()
{
    standin.is_capturing = true;
    return captured = new Graph;
}

void standin_end_capture()
{
    standin.is_capturing = false;
    captured = nullptr;
}

void standin_replay(Graph *graph)
{
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    for (const auto &kernel : *graph)
        kernel();
}
}
