// A libcuda.so.1 with two small GPUs, which runs the source of our kernels on the CPU, one thread
// after another. It tests the kernels' logic and our calls. It cannot test what only a GPU does.
//
// EMULATED_INIT_ERROR makes cuInit fail, EMULATED_CAPABILITY sets the GPU's major version, and
// EMULATED_VERSION the driver's. With EMULATED_LOST_ADDS, atomic adds do nothing.

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include <cuda.h>

#define __device__
#define __global__
#define __sincosf sincosf
#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define __uint_as_float(bits) __builtin_bit_cast(float, unsigned(bits))
#define __fadd_rn(a, b) (float(a) + float(b))
#define __fmul_rn(a, b) (float(a) * float(b))
#define __fdiv_rn(a, b) (float(a) / float(b))
#define __fsqrt_rn sqrtf
#define __double_as_longlong(value) __builtin_bit_cast(long long, value)
static struct {
  unsigned x;
} gridDim, blockDim, blockIdx, threadIdx;

static int setting(const char *name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}

// What each lane of the warp has offered so far. Lanes run from the last to the first.
static std::vector<unsigned long long> offered[32];

static unsigned long long __shfl_down_sync(unsigned, unsigned long long value, unsigned distance) {
  unsigned lane = threadIdx.x % 32;
  offered[lane].push_back(value);
  return lane + distance < 32 ? offered[lane + distance].at(offered[lane].size() - 1) : value;
}

static void atomicAdd(unsigned long long *sum, unsigned long long term) {
  if (!setting("EMULATED_LOST_ADDS", 0)) *sum += term;
}

#include "fill.cu"
#include "checksum.cu"
#include "portable.cu"

int modules_loaded, launches;
CUstream last_stream;

using Kernel = decltype(&fill_stream);
constexpr size_t GUARD_BYTES = 64;
static std::map<CUdeviceptr, size_t> allocations;
static thread_local CUcontext current;

template <class T, class U> static CUresult give(T *out, U value) {
  *out = T(value);
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) { return CUresult(setting("EMULATED_INIT_ERROR", 0)); }
CUresult cuDriverGetVersion(int *version) { return give(version, setting("EMULATED_VERSION", CUDA_VERSION)); }
CUresult cuGetErrorString(CUresult, const char **text) { return give(text, "emulated failure"); }
CUresult cuDeviceGetCount(int *count) { return give(count, 2); }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) { return give(bytes, 1ull << 33); }

CUresult cuDeviceGetName(char *name, int length, CUdevice) {
  strncpy(name, "Emulated GPU", length);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, setting("EMULATED_CAPABILITY", 9));
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, 3 + device);
  case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return give(value, 1536);
  default: return give(value, 0);
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return give(context, device + 1l); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return give(context, current); }
CUresult cuCtxSetCurrent(CUcontext context) { return give(&current, context); }
CUresult cuCtxGetDevice(CUdevice *device) { return give(device, long(current) - 1); }
CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent *event, unsigned) { return give(event, 1l); }
CUresult cuEventRecord(CUevent, CUstream) { return CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream, CUevent, unsigned) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
// NVRTC asks for the compilation cache of the driver, and does without.
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }

// The image comes from the real NVRTC: machine code for a GPU that it knows, and otherwise PTX.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  auto text = static_cast<const char *>(image);
  bool is_known = setting("EMULATED_CAPABILITY", 9) < 50;
  // The portable kernel comes last. It must have nothing that rounds otherwise than a CPU does.
  auto portable = is_known ? "" : strstr(text, ".entry fill_portable");
  bool is_right = is_known ? !memcmp(text, "\177ELF", 4) : !!portable;
  for (auto loose : {"fma.", ".approx", ".ftz", "mul.f32", "add.f32", "sub.f32"}) {
    is_right = is_right && !strstr(portable, loose);
  }
  modules_loaded++;
  return is_right ? give(module, 1l) : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *name) {
  if (!strcmp(name, "add_block_sums")) return give(function, add_block_sums);
  if (!strcmp(name, "fill_portable")) return give(function, fill_portable);
  std::map<std::string, Kernel> kernels{{"fill_stream", fill_stream}, {"fill_launch", fill_launch}};
  return kernels.count(name) ? give(function, kernels[name]) : CUDA_ERROR_NOT_FOUND;
}

CUresult cuMemAlloc(CUdeviceptr *pointer, size_t bytes) {
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  *pointer = CUdeviceptr(calloc(bytes + GUARD_BYTES, 1));
  allocations[*pointer] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr pointer) {
  free(reinterpret_cast<void *>(pointer));
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr pointer, unsigned char value, size_t bytes, CUstream) {
  memset(reinterpret_cast<void *>(pointer), value, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void *host, CUdeviceptr pointer, size_t bytes, CUstream) {
  memcpy(host, reinterpret_cast<void *>(pointer), bytes);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream stream, void **arguments, void **) {
  if (!current || blocks == 0) return CUDA_ERROR_INVALID_VALUE;
  auto wide = [&](int index) { return *static_cast<u64 *>(arguments[index]); };
  auto kernel = reinterpret_cast<Kernel>(function);
  auto out = reinterpret_cast<u32 *>(wide(0));
  bool is_portable = function == CUfunction(fill_portable);
  bool is_checksum = function == CUfunction(add_block_sums);
  launches++;
  last_stream = stream;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    for (threadIdx.x = threads; threadIdx.x--;) {
      offered[threadIdx.x % 32].clear();
      if (is_checksum) {
        add_block_sums(reinterpret_cast<u64 *>(out), reinterpret_cast<u32 *>(wide(1)),
                       reinterpret_cast<u64 *>(wide(2)), *static_cast<Table *>(arguments[3]));
      } else if (is_portable) {
        fill_portable(reinterpret_cast<char *>(out), *static_cast<Portable *>(arguments[1]));
      } else {
        kernel(out, wide(1), wide(2), *static_cast<u32 *>(arguments[3]), wide(4), wide(5), wide(6));
      }
    }
  }
  if (is_portable || is_checksum) return CUDA_SUCCESS;
  static const char untouched[GUARD_BYTES] = {};
  auto guard = reinterpret_cast<char *>(wide(0) + allocations.at(wide(0)));
  return memcmp(guard, untouched, GUARD_BYTES) ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}
