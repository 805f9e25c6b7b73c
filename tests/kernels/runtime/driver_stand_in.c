// Stands in for libcuda.so.1. It is compiled against the real cuda.h, and records what it is given.
#include <cuda.h>
#include <stdint.h>
#include <string.h>

struct {
  uint64_t grid[3], block[3], shared_bytes, stream, pdl, max_shared_bytes;
  char name[64], image[8], argument[4096];
} recorded;
size_t argument_bytes;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  memcpy(recorded.image, image, 4);
  *module = (CUmodule)11;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  strncpy(recorded.name, name, sizeof recorded.name - 1);
  *function = (CUfunction)22;
  return module == (CUmodule)11 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
    recorded.max_shared_bytes = value;
  return function == (CUfunction)22 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** params,
                          void** extra) {
  if (function != (CUfunction)22 || extra || c->sharedMemBytes > recorded.max_shared_bytes)
    return CUDA_ERROR_INVALID_VALUE;
  uint64_t sizes[] = {c->gridDimX, c->gridDimY, c->gridDimZ,
                      c->blockDimX, c->blockDimY, c->blockDimZ};
  memcpy(&recorded, sizes, sizeof sizes);
  recorded.shared_bytes = c->sharedMemBytes, recorded.stream = (uintptr_t)c->hStream;
  recorded.pdl = c->numAttrs == 1 && c->attrs->value.programmaticStreamSerializationAllowed == 1 &&
                 c->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  memcpy(recorded.argument, params[0], argument_bytes);
  return CUDA_SUCCESS;
}

// The descriptor is the list of the sizes.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* dims, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* element_strides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if ((uintptr_t)map % 64 || type != CU_TENSOR_MAP_DATA_TYPE_INT32 ||
      rank != 2 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      swizzle != CU_TENSOR_MAP_SWIZZLE_NONE || promotion != CU_TENSOR_MAP_L2_PROMOTION_L2_256B ||
      fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
    return CUDA_ERROR_INVALID_VALUE;
  *map = (CUtensorMap){{(uintptr_t)address, dims[0], dims[1], strides[0], box[0], box[1],
                        element_strides[0], element_strides[1]}};
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

// `cuda.bindings` finds the driver's functions through this one.
CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
#define FIND(f) !strcmp(name, #f) ? (void*)f:
  *function = FIND(cuModuleLoadData) FIND(cuModuleGetFunction) FIND(cuFuncSetAttribute)
      FIND(cuLaunchKernelEx) FIND(cuDriverGetVersion) NULL;
  return CUDA_SUCCESS;
}
