// What an H100 says of itself.
#include <cuda_runtime_api.h>

#include <cstring>

#include "memory.hpp"

namespace {

cudaDeviceProp h100() {
  cudaDeviceProp p = {};
  std::strcpy(p.name, "NVIDIA H100 80GB HBM3");
  p.major = 9;
  p.totalGlobalMem = device_capacity;
  p.multiProcessorCount = 132;
  p.warpSize = 32;
  p.l2CacheSize = 50 << 20;
  p.memoryBusWidth = 5120;
  p.regsPerMultiprocessor = p.regsPerBlock = 65536;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = 2147483647;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.sharedMemPerBlock = 49152;
  p.sharedMemPerBlockOptin = 232448;
  p.sharedMemPerMultiprocessor = 233472;
  return p;
}

int attribute_of(const cudaDeviceProp& p, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return p.major;
    case cudaDevAttrComputeCapabilityMinor:
      return p.minor;
    case cudaDevAttrMultiProcessorCount:
      return p.multiProcessorCount;
    case cudaDevAttrMaxGridDimX:
      return p.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return p.sharedMemPerBlock;
    case cudaDevAttrWarpSize:
      return p.warpSize;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate:
      return 1980000;
    default:
      return p.maxThreadsPerBlock;  // the others only shape launches, which are dropped
  }
}

template <typename T>
cudaError_t answer(T* place, T value) {
  *place = value;
  return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, 13000); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, 13000); }
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) { return answer(p, h100()); }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return answer(value, attribute_of(h100(), attribute));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 2);
}
}
