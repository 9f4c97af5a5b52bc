// Calls that torch is linked to, and that the real NCCL must not answer for our communicators.
extern "C" {

int vgpuNcclUnsupported() {
  return 5;  // ncclInvalidUsage
}

#define UNSUPPORTED(name) int name() __attribute__((alias("vgpuNcclUnsupported")));
UNSUPPORTED(ncclCommInitAll)
UNSUPPORTED(ncclCommShrink)
UNSUPPORTED(ncclCommGrow)
UNSUPPORTED(ncclCommGetUniqueId)
UNSUPPORTED(ncclCommMemStats)
UNSUPPORTED(ncclCommResume)
UNSUPPORTED(ncclCommRevoke)
UNSUPPORTED(ncclCommSuspend)
UNSUPPORTED(ncclGroupSimulateEnd)
UNSUPPORTED(ncclGetMultimemDeviceLeInfo)
UNSUPPORTED(ncclGetPeerDeviceLeInfo)
UNSUPPORTED(ncclWinGetUserPtr)
UNSUPPORTED(ncclPutSignal)
UNSUPPORTED(ncclSignal)
UNSUPPORTED(ncclWaitSignal)
UNSUPPORTED(ncclAllGatherConfig)
UNSUPPORTED(ncclAllReduceConfig)
UNSUPPORTED(ncclAlltoAllConfig)
UNSUPPORTED(ncclBroadcastConfig)
UNSUPPORTED(ncclGatherConfig)
UNSUPPORTED(ncclReduceConfig)
UNSUPPORTED(ncclReduceScatterConfig)

}  // extern "C"
