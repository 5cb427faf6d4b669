#include "ir/ops/window.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "onnxopt/status.h"

namespace onnxopt {
namespace {

// Keeps every product that a kernel forms of these parameters within 64 bits.
constexpr int64_t kMaxParameter = (int64_t{1} << 31) - 1;

struct SymbolicWindow {
  Shape output;  // With the batch and the channels.
  Shape kernel;
  Shape pads_begin;
  Shape pads_end;
  Dims strides;
  Dims dilations;
  int64_t groups = 1;
};

// `count` entries, each `least` or else zero where the attribute is absent.
absl::StatusOr<Dims> ReadList(const Node& node, std::string_view name, size_t count,
                              int64_t least) {
  const absl::Span<const int64_t> given = node.GetInts(name);
  if (given.empty()) return Dims(count, std::max<int64_t>(least, 0));
  bool valid = given.size() == count;
  for (const int64_t value : given) valid = valid && value >= least && value <= kMaxParameter;
  if (!valid) {
    return Invalid(name, " is [", absl::StrJoin(given, ","), "], but must have ", count,
                   " entries from ", least, " to ", kMaxParameter);
  }
  return Dims(given.begin(), given.end());
}

absl::Status ReadFilter(const Node& node, absl::Span<const Dim> input,
                        absl::Span<const Dim> weights, SymbolicWindow& window) {
  const auto mismatch = [&](std::string_view what) {
    return Invalid("input ", FormatShape(input), " and weights ", FormatShape(weights),
                   " disagree in ", what);
  };
  if (weights.size() != input.size()) return mismatch("rank");
  window.groups = node.GetInt("group", 1);
  if (window.groups < 1) return Invalid("group must be positive, but is ", window.groups);
  const bool transposed = node.op == "ConvTranspose";
  if (Differ(input[1], transposed ? weights[0] : weights[1] * window.groups) ||
      Differ(FloorMod(weights[0], window.groups), 0)) {
    return mismatch(absl::StrCat("channels for group=", window.groups));
  }
  window.output = {input[0], transposed ? weights[1] * window.groups : weights[0]};
  window.kernel.assign(weights.begin() + 2, weights.end());
  const absl::Span<const int64_t> stated = node.GetInts("kernel_shape");
  for (size_t i = 0; i < stated.size(); ++i) {
    if (stated.size() != window.kernel.size() || Differ(window.kernel[i], stated[i])) {
      return Invalid("kernel_shape [", absl::StrJoin(stated, ","), "] is not that of weights ",
                     FormatShape(weights));
    }
    window.kernel[i] = stated[i];
  }
  for (const Dim& size : window.kernel) {
    if (Below(size, 1)) return Invalid("weights ", FormatShape(weights), " have an empty kernel");
  }
  return absl::OkStatus();
}

// The positions of a pooling window that overhangs the padded input by `-room` at first.
Dim PooledSize(const Dim& size, const Dim& room, int64_t stride, int64_t pad, bool ceil_mode) {
  // The division truncates, as ONNX's own does: a window a little too large still gives one output.
  if (!ceil_mode && room.lower_bound() > -stride) return Max(FloorDiv(room, stride) + 1, 1);
  if (!ceil_mode) return TruncDiv(room, stride) + 1;
  // The last window must start before the padding at the end.
  const Dim positions = CeilDiv(room, stride) + 1;
  return Max(positions - 1, Min(positions, CeilDiv(size + pad, stride)));
}

absl::StatusOr<SymbolicWindow> Resolve(const Node& node, absl::Span<const Dim> input,
                                       absl::Span<const Dim> weights) {
  const bool pooling = node.op.ends_with("Pool");
  const bool global = node.op.starts_with("Global");
  const bool transposed = node.op == "ConvTranspose";
  if (input.size() < (global ? 2U : 3U)) {
    return Invalid("input ", FormatShape(input), " needs a batch, channels and a spatial axis");
  }
  const size_t rank = input.size() - 2;
  SymbolicWindow window;
  window.output = {input[0], input[1]};
  window.pads_begin.resize(rank);
  window.pads_end.resize(rank);
  ASSIGN_OR_RETURN(window.strides, ReadList(node, "strides", rank, 1));
  ASSIGN_OR_RETURN(window.dilations, ReadList(node, "dilations", rank, 1));
  if (global) {
    window.kernel.assign(input.begin() + 2, input.end());
    window.output.resize(input.size(), 1);
    return window;
  }
  if (pooling) {
    if (node.GetInts("kernel_shape").empty()) return Invalid("kernel_shape is missing");
    ASSIGN_OR_RETURN(const Dims kernel, ReadList(node, "kernel_shape", rank, 1));
    window.kernel = ToShape(kernel);
  } else {
    RETURN_IF_ERROR(ReadFilter(node, input, weights, window));
  }
  const std::string_view auto_pad = node.GetString("auto_pad", "NOTSET");
  const bool upper = auto_pad == "SAME_UPPER";
  const bool same = upper || auto_pad == "SAME_LOWER";
  Dims pads(2 * rank, 0);
  if (auto_pad == "NOTSET" || auto_pad.empty()) {
    ASSIGN_OR_RETURN(pads, ReadList(node, "pads", 2 * rank, -kMaxParameter));
  } else if (!same && auto_pad != "VALID") {
    return Invalid("auto_pad '", auto_pad, "' is not NOTSET, VALID, SAME_UPPER or SAME_LOWER");
  }
  ASSIGN_OR_RETURN(const Dims extra, ReadList(node, "output_padding", rank, 0));
  absl::Span<const int64_t> stated = node.GetInts("output_shape");
  if (stated.size() == rank + 2) stated.remove_prefix(2);
  if (!stated.empty() && stated.size() != rank) return Invalid("output_shape has the wrong length");

  for (size_t i = 0; i < rank; ++i) {
    const int64_t stride = window.strides[i];
    const Dim size = input[i + 2].AtLeast(pooling ? 1 : 0);
    const Dim span = (window.kernel[i] - 1) * window.dilations[i] + 1;
    std::optional<Dim> total_pad;
    Dim skipped = 0;
    Dim result;
    if (transposed) {
      const Dim full = (size - 1) * stride + extra[i] + span;
      result =
          !stated.empty() ? stated[i] : (same ? size * stride : full - pads[i] - pads[i + rank]);
      if (!stated.empty() || same) total_pad = Max(full - result, 0);

    } else if (same) {
      result = CeilDiv(size, stride);
      const Dim needed = (result - 1) * stride + span - size;
      total_pad = Max(needed, 0);
      // A stride over the kernel can leave pixels to spare. ONNX does not say where the windows
      // then lie; ONNX Runtime puts them near the middle, and rounds in these four ways.
      skipped = FloorDiv(Max(Dim(upper ? 0 : -1) - (pooling ? 0 : 1) - needed, 0), 2);
    } else {
      const Dim room = size + pads[i] + pads[i + rank] - span;
      result = pooling ? PooledSize(size, room, stride, pads[i], node.GetInt("ceil_mode", 0) != 0)
                       : FloorDiv(room, stride) + 1;
    }
    const int64_t least = pooling || same ? 0 : 1;
    if (Below(result, least) || (pooling && size == 0) || span.overflowed()) {
      return Invalid("a window of ", FormatShape(window.kernel), " does not fit input ",
                     FormatShape(input));
    }
    window.output.push_back(result.AtLeast(least));
    window.pads_begin[i] = pads[i];
    window.pads_end[i] = pads[i + rank];
    if (total_pad) {
      window.pads_begin[i] = upper ? FloorDiv(*total_pad, 2) : CeilDiv(*total_pad, 2);
      window.pads_end[i] = *total_pad - window.pads_begin[i];
      window.pads_begin[i] = window.pads_begin[i] - skipped;
    }
  }
  return window;
}

}  // namespace

absl::StatusOr<Window> ReadWindow(const Node& node, absl::Span<const int64_t> input,
                                  absl::Span<const int64_t> weights) {
  ASSIGN_OR_RETURN(SymbolicWindow resolved, Resolve(node, ToShape(input), ToShape(weights)));
  ASSIGN_OR_RETURN(const Dims output, RequireConstants(resolved.output, "the output's sizes"));
  Window window;
  window.batch = input[0];
  window.in_channels = input[1];
  window.out_channels = output[1];
  window.groups = resolved.groups;
  window.input.assign(input.begin() + 2, input.end());
  window.output.assign(output.begin() + 2, output.end());
  window.strides = std::move(resolved.strides);
  window.dilations = std::move(resolved.dilations);
  ASSIGN_OR_RETURN(window.kernel, RequireConstants(resolved.kernel, "the kernel's sizes"));
  ASSIGN_OR_RETURN(window.pads_begin, RequireConstants(resolved.pads_begin, "the pads"));
  ASSIGN_OR_RETURN(window.pads_end, RequireConstants(resolved.pads_end, "the pads"));
  for (int i = 0; i < window.rank(); ++i) {
    const int64_t reach = (window.kernel[i] - 1) * window.dilations[i] + 1 - window.pads_begin[i];
    if (node.op == "ConvTranspose") {
      // Whatever lengthens the output, output_padding included, shortens the pad at the end.
      window.pads_end[i] = (window.input[i] - 1) * window.strides[i] + reach - window.output[i];
    } else if (node.op == "AveragePool" && node.opset() < 19) {
      // There ONNX Runtime counts all that the last window overhangs as padding.
      window.pads_end[i] = std::max(
          window.pads_end[i], (window.output[i] - 1) * window.strides[i] + reach - window.input[i]);
    }
  }
  return window;
}

absl::StatusOr<Shape> WindowOutputShape(const Node& node, absl::Span<const Dim> input,
                                        absl::Span<const Dim> weights) {
  ASSIGN_OR_RETURN(SymbolicWindow window, Resolve(node, input, weights));
  return std::move(window.output);
}

absl::StatusOr<Window> ReadCol2Im(const Operands& in) {
  ASSIGN_OR_RETURN(const Dims columns, in.dims(0));
  const std::optional<Dims> image = in.Ints(1).constants();
  const std::optional<Dims> block = in.Ints(2).constants();
  if (!image || !block || image->size() != block->size() || columns.size() != 3) {
    return Invalid("expected an input of rank 3, and image and block shapes of one length");
  }
  const size_t rank = image->size();
  Window window;
  window.batch = columns[0];
  window.input = *image;
  window.kernel = *block;
  ASSIGN_OR_RETURN(window.strides, ReadList(in.node(), "strides", rank, 1));
  ASSIGN_OR_RETURN(window.dilations, ReadList(in.node(), "dilations", rank, 1));
  ASSIGN_OR_RETURN(const Dims pads, ReadList(in.node(), "pads", 2 * rank, 0));
  window.pads_begin.assign(pads.data(), pads.data() + rank);
  window.pads_end.assign(pads.data() + rank, pads.data() + 2 * rank);
  Shape grid;
  for (size_t i = 0; i < rank; ++i) {
    const Dim span = (Dim(window.kernel[i]) - 1) * window.dilations[i] + 1;
    const Dim room = Dim(window.input[i]) + pads[i] + pads[i + rank] - span;
    if (window.kernel[i] < 1 || window.input[i] < 0 || !AtMost(0, room)) {
      return Invalid("a block does not fit the image");
    }
    grid.push_back(FloorDiv(room, window.strides[i]) + 1);
  }
  const std::optional<int64_t> taps = ElementCount(window.kernel);
  if (!taps || columns[1] % *taps != 0 || Product(grid) != columns[2]) {
    return Invalid("input ", in[0].ToString(), " does not hold ", FormatShape(grid), " blocks of ",
                   FormatShape(ToShape(window.kernel)));
  }
  window.in_channels = window.out_channels = columns[1] / *taps;
  ASSIGN_OR_RETURN(window.output, RequireConstants(grid, "the numbers of blocks"));
  return window;
}

}  // namespace onnxopt
