// How programs find the driver's functions, and those that exist only to be refused.
#include <dlfcn.h>

#include <string>

namespace {

constexpr int kInvalidValue = 1;
constexpr int kNotSupported = 801;

// Of a function with several versions we have one, which is the one that callers ask for.
void* find(const std::string& name) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  for (const char* version : {"_v3", "_v2", ""}) {
    if (void* function = dlsym(self, (name + version).c_str())) return function;
  }
  return dlsym(self, "vgpuUnsupported");
}

}  // namespace

extern "C" {

int vgpuUnsupported() {
  return kNotSupported;
}

int vgpuIgnored() {
  return 0;
}

int cuDriverGetVersion(int* version);

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long,
                        int* status) {
  int driver = 0;
  if (version != 0 && cuDriverGetVersion(&driver) == 0 && version > driver) return kInvalidValue;
  if (status != nullptr) *status = 0;
  *function = find(name);
  return 0;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                     unsigned long long flags, int* status) {
  return cuGetProcAddress_v2(name, function, 0, flags, status);
}

#define IGNORED(name) int name() __attribute__((alias("vgpuIgnored")));
IGNORED(cudaProfilerStart)
IGNORED(cudaProfilerStop)

// torch is linked to these, or the real runtime would answer them.
#define UNSUPPORTED(name) int name() __attribute__((alias("vgpuUnsupported")));
UNSUPPORTED(cudaIpcGetMemHandle)
UNSUPPORTED(cudaIpcOpenMemHandle)
UNSUPPORTED(cudaIpcGetEventHandle)
UNSUPPORTED(cudaIpcOpenEventHandle)
UNSUPPORTED(cuGetExportTable)
UNSUPPORTED(cuFuncGetAttribute)
UNSUPPORTED(cuFuncSetAttribute)
UNSUPPORTED(cuFuncSetCacheConfig)
UNSUPPORTED(cuLaunchCooperativeKernel)
UNSUPPORTED(cuLaunchKernel)
UNSUPPORTED(cuLaunchKernelEx)
UNSUPPORTED(cuLinkAddData_v2)
UNSUPPORTED(cuLinkComplete)
UNSUPPORTED(cuLinkCreate_v2)
UNSUPPORTED(cuModuleGetFunction)
UNSUPPORTED(cuModuleLoad)
UNSUPPORTED(cuModuleLoadData)
UNSUPPORTED(cuModuleLoadDataEx)
UNSUPPORTED(cuModuleUnload)
UNSUPPORTED(cuOccupancyMaxActiveBlocksPerMultiprocessor)
UNSUPPORTED(cuPointerGetAttribute)
UNSUPPORTED(cuTensorMapEncodeTiled)

}  // extern "C"
