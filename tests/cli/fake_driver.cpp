// As much of libcuda as d2hu calls before it opens a GPU: two cards of 16 GiB. The test defines INIT (what cuInit
// returns), MAJOR (of the compute capability) and VERSION (of CUDA).
#include <cstddef>
#include <cstring>

extern "C" {
int cuInit(unsigned) { return INIT; }
int cuGetErrorName(int code, const char** name) { return *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", code != 803; }
int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int, int) { return std::strcpy(name, "Fake card"), 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = size_t{16} << 30, 0; }
// Attribute 75 is the major compute capability.
int cuDeviceGetAttribute(int* value, int attribute, int) { return *value = attribute == 75 ? MAJOR : 0, 0; }
}
