#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>

#include "runtime/hip/products/method.h"
#include "runtime/hip/products/persistent.hip"

namespace onnxopt::hip {
namespace {

static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));

// The plug-in links the runtime only, which hands out the driver's functions.
template <typename Function>
Function* DriverFunction(const char* name) {
  void* address = nullptr;
  static_cast<void>(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault));
  return reinterpret_cast<Function*>(address);
}

// The engine rounds floats to TF32 as it copies them.
CUtensorMapDataType MapType(DType dtype) {
  return dtype == DType::kFloat32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                  : CU_TENSOR_MAP_DATA_TYPE_UINT16;
}

bool MapMatrix(TensorMap& map, DType dtype, const void* data, Index depth, Index rows,
               Index row_step, int tile_rows, bool shuffles = false) {
  static auto* const kEncode =
      DriverFunction<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const int bytes = BitWidth(dtype) / 8;
  const cuuint64_t pitch = (rows == 1 ? depth : row_step) * bytes;
  std::array<cuuint64_t, 5> sizes = {static_cast<cuuint64_t>(depth), static_cast<cuuint64_t>(rows)};
  std::array<cuuint64_t, 4> pitches = {pitch};
  std::array<cuuint32_t, 5> box = {static_cast<cuuint32_t>(kStepBytes / bytes),
                                   static_cast<cuuint32_t>(tile_rows)};
  if (shuffles) {
    // Row 8 q + 2 j + e of each 32 lands in row 8 j + 2 q + e.
    sizes = {sizes[0], 2, 4, 4, static_cast<cuuint64_t>(CeilDiv(rows, kShuffledColumns))};
    pitches = {pitch, 8 * pitch, 2 * pitch, kShuffledColumns * pitch};
    box = {box[0], 2, 4, 4, box[1] / kShuffledColumns};
  }
  const std::array<cuuint32_t, 5> strides = {1, 1, 1, 1, 1};
  return kEncode != nullptr && pitch != 0 &&
         kEncode(reinterpret_cast<CUtensorMap*>(&map), MapType(dtype), shuffles ? 5 : 2,
                 const_cast<void*>(data), sizes.data(), pitches.data(), box.data(), strides.data(),
                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

bool MapImage(TensorMap& map, DType dtype, const ProductParams& problem, int tile_rows) {
  static auto* const kEncode =
      DriverFunction<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col");
  constexpr int kMostReach = 127;  // The fields of a map and of a copy are narrow.
  const ProductOperand& image = problem.a;
  const int bytes = BitWidth(dtype) / 8;
  // A step must not straddle two taps.
  if (kEncode == nullptr ||
      (problem.taps[2].value % kStepChunks != 0 && problem.chunks > problem.taps[2].value)) {
    return false;
  }
  const int images = problem.rows / image.axes[0].positions.value / image.axes[1].positions.value;
  std::array<cuuint64_t, 4> sizes = {static_cast<cuuint64_t>(problem.run), 0, 0,
                                     static_cast<cuuint64_t>(images)};
  std::array<cuuint64_t, 3> pitches = {0, 0, static_cast<cuuint64_t>(image.image_step * bytes)};
  std::array<cuuint32_t, 4> strides = {1, 1, 1, 1};
  // The first tap's positions run from `lower` to `upper` past the last pixel.
  std::array<int, 2> lower = {};
  std::array<int, 2> upper = {};
  for (const int i : {0, 1}) {
    const OperandAxis& axis = image.axes[1 - i];
    sizes[1 + i] = axis.extent;
    pitches[i] = axis.step * bytes;
    strides[1 + i] = axis.stride;
    lower[i] = -axis.pad;
    upper[i] = axis.positions.value * axis.stride - axis.pad - axis.extent;
    if (std::abs(lower[i]) > kMostReach || std::abs(upper[i]) > kMostReach ||
        (problem.taps[1 - i].value - 1) * axis.dilation > kMostReach) {
      return false;
    }
  }
  return kEncode(
             reinterpret_cast<CUtensorMap*>(&map), MapType(dtype), 4, const_cast<void*>(image.data),
             sizes.data(), pitches.data(), lower.data(), upper.data(), kStepBytes / bytes,
             tile_rows, strides.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace

bool MapOperands(DType dtype, int tile_rows, int tile_columns, MappedParams& params) {
  const ProductParams& problem = params.product;
  const std::optional<Index> row_step = RowStep(problem, problem.a);
  params.unfolds = !row_step;
  return problem.batch_rank == 0 &&
         MapMatrix(params.b, dtype, problem.b.data, problem.b.image_step, problem.columns,
                   problem.b.image_step, tile_columns, params.shuffles) &&
         (row_step ? MapMatrix(params.a, dtype, problem.a.data, problem.run, problem.rows,
                               *row_step, tile_rows)
                   : MapImage(params.a, dtype, problem, tile_rows));
}

}  // namespace onnxopt::hip
