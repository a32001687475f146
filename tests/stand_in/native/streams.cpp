// Streams and events. All work is done at once, so these only say in the log what was waited for.
#include <cuda_runtime_api.h>

#include <atomic>
#include <map>
#include <mutex>

#include "log.hpp"

namespace {

constexpr int polls_until_done = 1000;

struct Pending {
  cudaStream_t stream;
  int polls = 0;
};

std::atomic<uintptr_t> last_handle = 16;
std::mutex mutex;
// While the log is kept, the device is as slow as it may be: an event stays pending until the host
// waits for it. If the allocators' polls succeeded, they would hide a wait that is missing.
auto& pending = *new std::map<cudaEvent_t, Pending>;

}  // namespace

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  *stream = reinterpret_cast<cudaStream_t>(last_handle += 16);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = reinterpret_cast<cudaEvent_t>(last_handle += 16);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  std::lock_guard guard(mutex);
  pending.erase(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  note({Kind::record, stream, event});
  std::lock_guard guard(mutex);
  if (is_logging()) pending[event] = {stream};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  note({Kind::wait, stream, event});
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  note({Kind::sync_event, nullptr, event});
  std::lock_guard guard(mutex);
  pending.erase(event);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (std::lock_guard guard(mutex); is_logging() && pending.contains(event)) {
    if (++pending[event].polls < polls_until_done) return cudaErrorNotReady;
  }
  return cudaEventSynchronize(event);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  note({Kind::sync_stream, stream, nullptr});
  std::lock_guard guard(mutex);
  std::erase_if(pending, [&](const auto& item) { return item.second.stream == stream; });
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

cudaError_t cudaDeviceSynchronize() {
  note({Kind::sync_device, nullptr, nullptr});
  std::lock_guard guard(mutex);
  pending.clear();
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
}
