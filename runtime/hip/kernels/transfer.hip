#include "runtime/hip/kernels/prelude.hip"

namespace onnxopt::hip {

struct TransferParams {
  U8* to;  // Both are aligned to 16 bytes.
  const U8* from;
  Index bytes;
};

#ifdef ONNXOPT_DEVICE_CODE

ONNXOPT_DEVICE void Transfer(const TransferParams& p) {
  ONNXOPT_FOR_EACH(i, p.bytes / 16) {
    StoreVec(reinterpret_cast<U32*>(p.to) + i * 4,
             LoadVec<4>(reinterpret_cast<const U32*>(p.from) + i * 4));
  }
  // The last threads often have nothing else to wait for.
  const Index back = blockDim.x - threadIdx.x;
  if (blockIdx.x == 0 && back <= p.bytes % 16) p.to[p.bytes - back] = p.from[p.bytes - back];
}

#endif

}  // namespace onnxopt::hip
