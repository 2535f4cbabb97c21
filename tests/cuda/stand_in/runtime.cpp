// Stands in for libcudart: "device" memory is host memory, and kernels do nothing.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

static std::mutex lock;
static thread_local cudaError_t last_error;
static auto* sizes = new std::map<void*, size_t>;

static bool holds_gil() {
  static auto check = (int (*)())dlsym(RTLD_DEFAULT, "PyGILState_Check");
  return check && check();
}

extern "C" {
long live_bytes, launches, waits, device_waits, waits_holding_gil;

cudaError_t cudaMalloc(void** p, size_t n) {
  *p = mmap(0, n + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  std::lock_guard<std::mutex> held(lock);
  live_bytes += (*sizes)[*p] = n;
  return cudaSuccess;
}
cudaError_t cudaFree(void* p) {
  std::lock_guard<std::mutex> held(lock);
  if (auto found = sizes->find(p); found != sizes->end()) {
    live_bytes -= found->second;
    munmap(p, found->second + 1);
    sizes->erase(found);
  }
  return cudaSuccess;
}
cudaError_t cudaMallocHost(void** p, size_t n) { *p = calloc(1, n + 256); return cudaSuccess; }
cudaError_t cudaHostAlloc(void** p, size_t n, unsigned) { return cudaMallocHost(p, n); }
cudaError_t cudaMemcpy(void* to, const void* from, size_t n, cudaMemcpyKind) {
  waits_holding_gil += holds_gil();
  memcpy(to, from, n);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t n, cudaMemcpyKind kind, cudaStream_t) {
  if (kind == cudaMemcpyDeviceToHost) memset(to, 0, n);  // every output is zero
  return cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() { device_waits++; waits_holding_gil += holds_gil(); return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { waits++; waits_holding_gil += holds_gil(); return cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { *device = 0; return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { *count = 2; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { *version = 13000; return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { *version = 13000; return cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { *free = *total = 16ul << 30; return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr name, int) {
  *value = name == cudaDevAttrComputeCapabilityMajor ? 8
           : name == cudaDevAttrComputeCapabilityMinor ? 0
           : name == cudaDevAttrWarpSize ? 32 : 1024;
  return cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  memset(p, 0, sizeof *p);
  p->major = 8;
  p->warpSize = 32;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->multiProcessorCount = 108;
  p->maxThreadsPerMultiProcessor = 2048;
  p->sharedMemPerBlock = 49152;
  p->sharedMemPerBlockOptin = 160000;
  p->totalGlobalMem = 16ul << 30;
  p->maxGridSize[0] = 2147483647;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* s, unsigned) { *s = (cudaStream_t)malloc(8); return cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* s) { *s = cudaStreamCaptureStatusNone; return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* e, unsigned) { *e = (cudaEvent_t)8; return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorNoKernelImageForDevice ? "no kernel image is available for execution on the device" : "stand-in";
}
const char* cudaGetErrorName(cudaError_t) { return "stand-in"; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
int __cudaPushCallConfiguration() {
  launches++;
  if (getenv("STAND_IN_NO_CODE")) last_error = cudaErrorNoKernelImageForDevice;
  return 0;
}
void* __cudaRegisterFatBinary() { static void* handle; return &handle; }
}
