// Device memory, pinned memory, and copies between them.
#include "memory.hpp"

#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "log.hpp"

namespace {

constexpr size_t address_space = 1ull << 43;
constexpr size_t granule = 2 << 20;
constexpr size_t dry_copy_limit = 1 << 20;  // longer copies would make a dry run take real memory

using Blocks = std::map<const char*, size_t>;

// Two views of the same bytes. PyTorch gets addresses in the first, which the host cannot read.
char* device;
char* host;
size_t used;
bool dry;
std::mutex mutex;
// Never destroyed, since PyTorch frees memory while the process exits.
Blocks& blocks = *new Blocks;
Blocks& pinned = *new Blocks;

bool is_on_device(const void* p) { return p >= device && p < device + address_space; }

bool overlaps_pinned(const void* p, size_t size) {
  auto* start = static_cast<const char*>(p);
  auto after = pinned.lower_bound(start + size);
  return after != pinned.begin() && start < std::prev(after)->first + std::prev(after)->second;
}

bool is_pinned(const void* p) {
  std::lock_guard guard(mutex);
  return overlaps_pinned(p, 1);
}

char* readable(const void* p) {
  auto* address = static_cast<char*>(const_cast<void*>(p));
  return is_on_device(p) ? host + (address - device) : address;
}

char* map_view(char* at, int protection, int file) {
  int flags = MAP_SHARED | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  void* view = mmap(at, address_space, protection, flags, file, 0);
  if (view == MAP_FAILED) std::perror("the stand-in cannot map its memory"), std::abort();
  return static_cast<char*>(view);
}

}  // namespace

bool take_capacity(size_t size) {
  std::lock_guard guard(mutex);
  if (size > device_capacity - used) return false;
  used += size;
  return true;
}

void return_capacity(size_t size) {
  std::lock_guard guard(mutex);
  used -= size;
}

char* reserve_addresses(size_t size) {
  std::lock_guard guard(mutex);
  const char* start = device;
  for (auto [block, length] : blocks) {
    if (start + size <= block) break;
    start = block + (length + granule - 1) / granule * granule;
  }
  if (!is_on_device(start + size))
    std::fputs("the stand-in has no addresses left\n", stderr), std::abort();
  blocks[start] = size;
  return const_cast<char*>(start);
}

size_t free_addresses(char* start) {
  std::lock_guard guard(mutex);
  auto block = blocks.extract(start);
  return block ? block.mapped() : 0;
}

void discard(char* start, size_t size) { madvise(readable(start), size, MADV_REMOVE); }

extern "C" {

// A forked process calls this again, so as not to share its device memory with its parent.
void stand_in_start(int is_dry) {
  int file = memfd_create("stand-in", MFD_CLOEXEC);
  if (ftruncate(file, address_space)) std::perror("the stand-in has no memory"), std::abort();
  device = map_view(device, PROT_NONE, file);
  host = map_view(host, PROT_READ | PROT_WRITE, file);
  close(file);
  dry = is_dry;
}

int stand_in_is_dry() { return dry; }

char* stand_in_readable(const void* p) { return readable(p); }

cudaError_t cudaMalloc(void** p, size_t size) {
  if (!take_capacity(size)) return cudaErrorMemoryAllocation;
  *p = size ? reserve_addresses(size) : nullptr;
  return cudaSuccess;
}

cudaError_t cudaFree(void* p) {
  if (!p) return cudaSuccess;
  cudaDeviceSynchronize();
  size_t size = free_addresses(static_cast<char*>(p));
  discard(static_cast<char*>(p), size);
  return_capacity(size);
  return size ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = device_capacity - used;
  *total = device_capacity;
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* p, size_t size, unsigned) {
  if (!p || !size) return cudaErrorInvalidValue;
  std::lock_guard guard(mutex);
  if (overlaps_pinned(p, size)) return cudaErrorHostMemoryAlreadyRegistered;
  pinned[static_cast<char*>(p)] = size;
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* p) {
  std::lock_guard guard(mutex);
  return pinned.erase(static_cast<char*>(p)) ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaHostAlloc(void** p, size_t size, unsigned) {
  *p = nullptr;
  if (!size) return cudaSuccess;
  *p = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1,
            0);
  return *p == MAP_FAILED ? cudaErrorMemoryAllocation : cudaHostRegister(*p, size, 0);
}

cudaError_t cudaFreeHost(void* p) {
  cudaDeviceSynchronize();
  std::lock_guard guard(mutex);
  if (auto block = pinned.extract(static_cast<char*>(p))) munmap(p, block.mapped());
  return cudaSuccess;
}

size_t stand_in_pinned_bytes() {
  std::lock_guard guard(mutex);
  size_t total = 0;
  for (auto [start, size] : pinned) total += size;
  return total;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* p) {
  *attributes = {};
  if (is_pinned(p)) attributes->type = cudaMemoryTypeHost;
  if (is_on_device(p)) attributes->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  if (!dry || size < dry_copy_limit) std::memmove(readable(to), readable(from), size);
  Label label = !is_on_device(from) ? fetch : is_on_device(to) ? copy : send;
  // The driver is done with pageable memory by the time that this call returns.
  if (is_on_device(from) || is_pinned(from)) note({Kind::read, stream, from, size, label});
  if (!is_on_device(to) && !is_pinned(to)) return cudaStreamSynchronize(stream);
  note({Kind::write, stream, to, size, label});
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* p, int value, size_t size, cudaStream_t stream) {
  if (!dry || size < dry_copy_limit) std::memset(readable(p), value, size);
  note({Kind::write, stream, p, size, fill});
  return cudaSuccess;
}
}
