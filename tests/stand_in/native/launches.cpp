// Calls that succeed and do nothing. Their arguments are ignored, so no header declares them here.
extern "C" {

int cudaSetDevice() { return 0; }
int cudaGetLastError() { return 0; }
int cudaPeekAtLastError() { return 0; }
int cudaThreadExchangeStreamCaptureMode() { return 0; }
int cudaFuncSetAttribute() { return 0; }
int cudaLaunchKernel() { return 0; }
int cudaLaunchKernelExC() { return 0; }
int __cudaGetKernel() { return 0; }
int __cudaLaunchKernel() { return 0; }
int __cudaPushCallConfiguration() { return 0; }
int __cudaPopCallConfiguration() { return 0; }
}
