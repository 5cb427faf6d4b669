// Operators on strings and n-grams.
#include "ir/support/text.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "onnxopt/axes.h"
#include "runtime/cpu/registry.h"
#include "runtime/cpu/tables.h"

namespace onnxopt::cpu {
namespace {

absl::Span<const std::string> Strings(const Tensor& tensor) {
  return {tensor.data<std::string>(), static_cast<size_t>(tensor.size())};
}

absl::Status RunStringConcat(Call& call) {
  const Dims& dims = call.output().dims();
  for (int slot = 0; slot < 2; ++slot) {
    const Dims strides = BroadcastStrides(call.input(slot).dims(), dims);
    for (int64_t i = 0; i < call.output().size(); ++i) {
      int64_t source = 0;
      for (int64_t axis = std::ssize(dims) - 1, rest = i; axis >= 0; rest /= dims[axis--]) {
        source += rest % dims[axis] * strides[axis];
      }
      std::string& result = call.output().mutable_data<std::string>()[i];
      if (slot == 0) result.clear();
      result += Strings(call.input(slot))[source];
    }
  }
  return absl::OkStatus();
}

// An empty delimiter stands for any run of white space, which then gives no empty parts.
std::vector<std::string_view> SplitText(std::string_view text, std::string_view delimiter,
                                        int64_t most) {
  std::vector<std::string_view> parts;
  if (delimiter.empty()) text = absl::StripAsciiWhitespace(text);
  while (!text.empty()) {
    size_t end = delimiter.empty() ? text.find_first_of(" \t\n\v\f\r") : text.find(delimiter);
    if (std::ssize(parts) == most) end = text.npos;
    parts.push_back(text.substr(0, end));
    if (end == text.npos) break;
    text.remove_prefix(end + delimiter.size());
    if (delimiter.empty()) text = absl::StripLeadingAsciiWhitespace(text);
    if (text.empty()) parts.emplace_back();
  }
  return parts;
}

absl::Status RunStringSplit(Call& call) {
  std::vector<std::vector<std::string_view>> rows;
  int64_t width = 0;
  for (const std::string& text : Strings(call.input(0))) {
    rows.push_back(SplitText(text, call.node().GetString("delimiter", ""),
                             call.node().GetInt("maxsplit", -1)));
    width = std::max(width, std::ssize(rows.back()));
  }
  Dims dims = call.input(0).dims();
  RETURN_IF_ERROR(call.Allocate(1, DType::kInt64, dims));
  dims.push_back(width);
  RETURN_IF_ERROR(call.Allocate(0, DType::kString, dims));
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    if (call.has_output(1)) call.Write<int64_t>(1)[i] = std::ssize(rows[i]);
    rows[i].resize(width);
    if (call.has_output(0)) std::ranges::copy(rows[i], call.Write<std::string>() + i * width);
  }
  return absl::OkStatus();
}

// By Unicode's one-to-one mappings, whatever the process's locale.
absl::StatusOr<std::string> ChangeCase(const std::string& text, bool upper) {
  const utf8proc_custom_func to_lower = [](int32_t code, void*) { return utf8proc_tolower(code); };
  // Unicode maps the sharp s to no single capital, but utf8proc does.
  const utf8proc_custom_func to_upper = [](int32_t code, void*) {
    return code == 0xdf ? code : utf8proc_toupper(code);
  };
  uint8_t* changed = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map_custom(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &changed,
                          utf8proc_option_t{}, upper ? to_upper : to_lower, nullptr);
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(changed, std::free);
  if (size < 0) return Invalid("'", Printable(text), "': ", utf8proc_errmsg(size));
  return std::string(changed, changed + size);
}

struct StopWords final : KernelState {
  bool case_sensitive = false;
  absl::flat_hash_set<std::string> words;

  absl::StatusOr<std::string> KeyOf(const std::string& word) const {
    return case_sensitive ? word : ChangeCase(word, /*upper=*/false);
  }
};

Prepared PrepareStopWords(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "case_change_action", {"NONE", "LOWER", "UPPER"}));
  auto stop = std::make_unique<StopWords>();
  stop->case_sensitive = node.GetInt("is_case_sensitive", 0) != 0;
  if (const auto* words = node.Get<std::vector<std::string>>("stopwords")) {
    for (const std::string& word : *words) {
      ASSIGN_OR_RETURN(std::string key, stop->KeyOf(word));
      stop->words.insert(std::move(key));
    }
  }
  return stop;
}

absl::Status RunStringNormalizer(Call& call) {
  const StopWords& stop = *call.prepared<StopWords>();
  const std::string_view action = call.node().GetString("case_change_action", "NONE");
  Dims dims = call.input(0).dims();
  if (dims.size() != 1 && (dims.size() != 2 || dims[0] != 1))
    return Invalid("it takes one row of words");
  std::vector<std::string> kept;
  for (const std::string& word : Strings(call.input(0))) {
    if (!stop.words.empty()) {
      ASSIGN_OR_RETURN(const std::string key, stop.KeyOf(word));
      if (stop.words.contains(key)) continue;
    }
    ASSIGN_OR_RETURN(kept.emplace_back(),
                     action == "NONE" ? word : ChangeCase(word, action == "UPPER"));
  }
  if (kept.empty()) kept.emplace_back();
  dims.back() = std::ssize(kept);
  return call.context().SetOutput(0, Tensor::Of(DType::kString, dims, std::move(kept)));
}

// The pool of n-grams as a trie over the positions of their tokens. Node 0 is the root.
struct Ngrams final : KernelState {
  KeyIndex tokens;
  absl::flat_hash_map<std::pair<int64_t, int64_t>, int64_t> children;
  std::vector<int64_t> columns = {-1};  // For each node; -1 where no n-gram ends.
  std::vector<double> weights;          // By column, if there are any.
  int64_t shortest = 0;
  int64_t longest = 0;
  int64_t most_skipped = 0;
};

Prepared PrepareNgrams(const Node& node, const Shapes& /*shapes*/) {
  RETURN_IF_ERROR(CheckChoice(node, "mode", {"TF", "IDF", "TFIDF"}));
  auto ngrams = std::make_unique<Ngrams>();
  const Tensor pool = ReadTable(node, {"pool_strings", "pool_int64s"});
  const absl::Span<const int64_t> starts = node.GetInts("ngram_counts");
  const absl::Span<const int64_t> columns = node.GetInts("ngram_indexes");
  ngrams->tokens = KeyIndex(pool);
  ngrams->weights = ReadNumbers(node, {"weights"});
  ngrams->shortest = node.GetInt("min_gram_length", 0);
  ngrams->longest = node.GetInt("max_gram_length", 0);
  ngrams->most_skipped = node.GetInt("max_skip_count", 0);
  size_t next = 0;
  for (int64_t n = 1; n <= std::ssize(starts); ++n) {
    const int64_t end = n < std::ssize(starts) ? starts[n] : pool.size();
    if (starts[n - 1] < 0 || starts[n - 1] > end || end > pool.size() ||
        (end - starts[n - 1]) % n != 0) {
      return Invalid("ngram_counts does not divide the pool into whole n-grams");
    }
    for (int64_t first = starts[n - 1]; first < end; first += n, ++next) {
      if (next >= columns.size() ||
          (!ngrams->weights.empty() && columns[next] >= std::ssize(ngrams->weights))) {
        return Invalid("ngram_indexes or weights has fewer entries than the pool has n-grams");
      }
      int64_t at = 0;
      for (int64_t i = first; i < first + n; ++i) {
        const auto [child, added] = ngrams->children.try_emplace(
            {at, ngrams->tokens.Find(pool, i).value_or(-1)}, std::ssize(ngrams->columns));
        if (added) ngrams->columns.push_back(-1);
        at = child->second;
      }
      ngrams->columns[at] = columns[next];
    }
  }
  return ngrams;
}

void CountNgrams(const Ngrams& ngrams, absl::Span<const int64_t> tokens, float* counts) {
  const int64_t size = std::ssize(tokens);
  for (int64_t skip = 0; skip <= std::min(ngrams.most_skipped, size); ++skip) {
    // A single token is the same n-gram at every skip.
    const int64_t shortest = std::max<int64_t>(ngrams.shortest, skip > 0 ? 2 : 1);
    for (int64_t first = 0; first < size; ++first) {
      int64_t at = 0;
      for (int64_t n = 1, i = first; n <= ngrams.longest && i < size; ++n, i += skip + 1) {
        const auto child = ngrams.children.find({at, tokens[i]});
        if (child == ngrams.children.end()) break;
        at = child->second;
        if (n >= shortest && ngrams.columns[at] >= 0) counts[ngrams.columns[at]] += 1;
      }
    }
  }
}

absl::Status RunTfIdf(Call& call) {
  const Ngrams& ngrams = *call.prepared<Ngrams>();
  RETURN_IF_ERROR(ngrams.tokens.Check(call.input(0)));
  const std::string_view mode = call.node().GetString("mode", "TF");
  const int64_t width = call.output().dims().back();
  std::vector<int64_t> tokens(call.input(0).dims().back());
  float* y = call.Write<float>();
  for (int64_t row = 0; row < call.output().size() / width; ++row, y += width) {
    for (int64_t i = 0; i < std::ssize(tokens); ++i) {
      tokens[i] = ngrams.tokens.Find(call.input(0), row * std::ssize(tokens) + i).value_or(-1);
    }
    std::fill_n(y, width, 0);
    CountNgrams(ngrams, tokens, y);
    for (int64_t i = 0; mode != "TF" && i < width; ++i) {
      if (mode == "IDF") y[i] = std::min(y[i], 1.0F);
      if (i < std::ssize(ngrams.weights)) y[i] *= static_cast<float>(ngrams.weights[i]);
    }
  }
  return absl::OkStatus();
}

constexpr Operator kTextOperators[] = {
    {"StringConcat", RunStringConcat, kStrings, 2},
    {"StringNormalizer", RunStringNormalizer, kStrings | kOwnOutputs, 1, PrepareStopWords},
    {"StringSplit", RunStringSplit, kStrings | kOwnOutputs},
    {"TfIdfVectorizer", RunTfIdf, kStrings | kIntegers, 1, PrepareNgrams},
};

}  // namespace

Operators TextOperators() { return kTextOperators; }

}  // namespace onnxopt::cpu
