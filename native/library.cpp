// The entry point that ONNX Runtime calls, and the list of operators.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "operators.h"

namespace modelport {
namespace {

constexpr const char* kDomain = "ai.modelport";
// Bundles hold these operators. A change to what one computes takes a new version, beside which the old one stays.
constexpr int kVersion = 1;
// The runtime does not tell an operator how many threads it has, so a session says it in this entry of its options.
constexpr const char* kThreadsEntry = "modelport.threads";
constexpr int64_t kMostThreads = 1024;

using Make = Kernel* (*)(const Attributes&, Precision);

struct Operator : OperatorTable {
  std::string title;
  Make make;
  Precision precision;
  std::vector<Element> inputs;
  size_t outputs;
  Element result;
  bool is_variadic = false;  // Its last input stands for any number of them.
  int64_t threads = 1;
};

struct Node {
  const Operator& op;
  const OrtApi* table;
  std::unique_ptr<Kernel> kernel;
};

const Operator& whole(const OperatorTable* table) { return *static_cast<const Operator*>(table); }

template <typename Work>
OrtStatus* status_of(const OrtApi* table, const char* title, const Work& work) {
  const char* reason = nullptr;
  try {
    work();
    return nullptr;
  } catch (const RuntimeError& error) {
    return error.status;
  } catch (const Refusal& refusal) {
    reason = refusal.reason;
  } catch (const std::exception&) {
    reason = "there is not enough memory";
  }
  char text[256];
  std::snprintf(text, sizeof text, "%s: %s", title, reason);
  return api::CreateStatus::in(table)(ErrorCode::kInvalidArgument, text);
}

OrtStatus* create(const OperatorTable* self, const OrtApi* table, const OrtKernelInfo* info, void** made) {
  const Operator& op = whole(self);
  return status_of(table, op.title.c_str(), [&] {
    std::unique_ptr<Kernel> kernel(op.make(Attributes(table, info), op.precision));
    *made = new Node{op, table, std::move(kernel)};
  });
}

OrtStatus* compute(void* made, OrtKernelContext* context) {
  const Node& node = *static_cast<Node*>(made);
  return status_of(node.table, node.op.title.c_str(),
                   [&] { node.kernel->run(Call(node.table, context, node.op.threads)); });
}

Operator declare(const std::string& title, Make make, Precision precision, std::vector<Element> inputs,
                 size_t outputs = 1, Element result = Element::kFloat) {
  using Self = const OperatorTable*;
  Operator op{{}, title, make, precision, std::move(inputs), outputs, result};
  op.version = kApiVersion;
  op.name = [](Self self) { return whole(self).title.c_str(); };
  op.provider = [](Self) { return "CPUExecutionProvider"; };
  op.input_type = [](Self self, size_t index) { return whole(self).inputs[index]; };
  op.input_count = [](Self self) { return whole(self).inputs.size(); };
  op.output_type = [](Self self, size_t) { return whole(self).result; };
  op.output_count = [](Self self) { return whole(self).outputs; };
  op.input_presence = [](Self self, size_t index) {
    const bool is_last = index + 1 == whole(self).inputs.size();
    return is_last && whole(self).is_variadic ? Presence::kVariadic : Presence::kRequired;
  };
  op.output_presence = [](Self, size_t) { return Presence::kRequired; };
  op.fewest_variadic_inputs = [](Self) { return 0; };
  op.variadic_inputs_are_alike = [](Self) { return 1; };
  op.input_memory = [](Self, size_t) { return Memory::kDefault; };
  op.first_version = op.last_version = [](Self) { return kVersion; };
  op.create = create;
  op.compute = compute;
  op.destroy = [](void* made) { delete static_cast<Node*>(made); };
  return op;
}

std::vector<Operator> declare_all() {
  constexpr Element kFloat = Element::kFloat, kMask = Element::kInt64;
  std::vector<Operator> all;
  auto add_layers = [&](Precision precision, const std::string& ending) {
    std::vector<Element> inputs = {kFloat, weight_type(precision), kFloat, kFloat, kFloat, kMask};
    if (precision == Precision::kInt8Blocks) inputs.push_back(Element::kUint8);
    if (has_groups(precision)) inputs.push_back(Element::kInt8);
    all.push_back(declare("Product" + ending, make_product, precision, inputs));
    // It also gives out its normalised input. A function cannot have an optional output.
    all.push_back(declare("ProductAndNorm" + ending, make_product, precision, inputs, 2));
    if (!has_groups(precision)) all.push_back(declare("Convolution" + ending, make_convolution, precision, inputs));
    if (precision == Precision::kInt16) all.push_back(declare("Winograd" + ending, make_winograd, precision, inputs));
  };
  add_layers(Precision::kFp32, "Fp32");
  add_layers(Precision::kBf16, "Bf16");
  add_layers(Precision::kInt16, "Int16");
  add_layers(Precision::kInt8, "Int8");
  add_layers(Precision::kInt8Blocks, "Int8Blocks");
  add_layers(Precision::kInt8Groups, "Int8Groups");
  add_layers(Precision::kInt4Groups, "Int4Groups");
  auto add_chained = [&](const std::string& title, Make make, Precision precision, std::vector<Element> inputs) {
    inputs.push_back(kFloat);
    all.emplace_back(declare(title, make, precision, std::move(inputs))).is_variadic = true;
  };
  auto add_direct_and_recurrent = [&](Precision precision, const std::string& ending) {
    auto inputs_with = [&](std::vector<Element> own) {
      own.insert(own.begin(), {kFloat, weight_type(precision), kFloat, kFloat});
      if (precision == Precision::kInt8Blocks) own.push_back(Element::kUint8);
      return own;
    };
    add_chained("Direct" + ending, make_direct, precision, inputs_with({}));
    all.push_back(declare("Lstm" + ending, make_lstm, precision, inputs_with({Element::kInt64, kFloat, kFloat}), 3));
    all.push_back(declare("Gru" + ending, make_gru, precision, inputs_with({Element::kInt64, kFloat}), 2));
  };
  add_direct_and_recurrent(Precision::kFp32, "Fp32");
  add_direct_and_recurrent(Precision::kBf16, "Bf16");
  add_direct_and_recurrent(Precision::kInt16, "Int16");
  add_direct_and_recurrent(Precision::kInt8, "Int8");
  add_direct_and_recurrent(Precision::kInt8Blocks, "Int8Blocks");
  add_chained("ChainedWinogradInt16", make_chained_winograd, Precision::kInt16,
              {kFloat, Element::kInt16, kFloat, kFloat});
  add_chained("ChainedDepthwise", make_chained_depthwise, Precision::kFp32, {kFloat, kFloat, kFloat});
  add_chained("Chain", make_chain, Precision::kFp32, {kFloat});
  all.push_back(declare("Means", make_means, Precision::kFp32, {kFloat}));
  all.push_back(declare("Moments", make_moments, Precision::kFp32, {kFloat, kFloat}, 2));
  all.push_back(declare("Norm", make_norm, Precision::kFp32, {kFloat, kFloat}));
  all.push_back(declare("Resample", make_resample, Precision::kFp32, {kFloat, kFloat, kFloat}));
  auto add_cache = [&](Precision precision, const std::string& ending) {
    const Element held = cache_type(precision), count = Element::kInt64;
    all.push_back(declare("CacheWrite" + ending, make_cache_write, precision,
                          {kFloat, kFloat, kFloat, kFloat, held, held, count}, 2, held));
    all.push_back(declare("CacheAttention" + ending, make_cache_attention, precision,
                          {kFloat, kFloat, kFloat, held, held, count, kFloat}));
    all.push_back(declare("PagedWrite" + ending, make_paged_write, precision,
                          {kFloat, kFloat, kFloat, kFloat, held, count, count}, 1, count));
    all.push_back(declare("PagedAttention" + ending, make_paged_attention, precision,
                          {kFloat, kFloat, kFloat, held, count, count, kFloat}));
  };
  add_cache(Precision::kFp32, "Fp32");
  add_cache(Precision::kInt16, "Fp16");
  all.push_back(declare("AttentionFp32", make_attention, Precision::kFp32, {kFloat, kFloat, kFloat, kFloat, kMask}));
  all.push_back(declare("AttentionInt16", make_attention, Precision::kInt16, {kFloat, kFloat, kFloat, kFloat, kMask}));
  all.push_back(declare("Spectrum", make_spectrum, Precision::kFp32, {kFloat, kFloat}));
  all.push_back(declare("Pooling", make_pooling, Precision::kFp32, {kFloat}));
  all.push_back(declare("Depthwise", make_depthwise, Precision::kFp32, {kFloat, kFloat, kFloat}));
  all.push_back(declare("ClearPadding", make_clear_padding, Precision::kFp32, {kFloat, kMask}));
  return all;
}

// Without the entry, it is as many as the runtime takes by itself, or twice that on cores with two threads each.
int64_t count_threads(const OrtApi* table, const OrtSessionOptions* options) {
  int has_entry = 0;
  check(api::HasSessionConfigEntry::in(table)(options, kThreadsEntry, &has_entry));
  if (!has_entry) return least(most(std::thread::hardware_concurrency(), 1), kMostThreads);
  char text[32] = {};
  size_t size = sizeof text;
  check(api::GetSessionConfigEntry::in(table)(options, kThreadsEntry, text, &size));
  const int64_t threads = std::strtol(text, nullptr, 10);
  require(threads > 0, "modelport.threads must be a positive number");
  return least(threads, kMostThreads);
}

// Sessions point into a domain without owning it, so one is made for each count of threads, and never freed.
OrtCustomOpDomain* domain_for(const OrtApi* table, int64_t threads) {
  struct Domain {
    std::vector<Operator> operators;
    OrtCustomOpDomain* made = nullptr;
  };
  static auto* const domains = new std::map<int64_t, Domain>;
  static std::mutex guard;
  const std::lock_guard<std::mutex> held(guard);
  Domain& domain = (*domains)[threads];
  if (domain.operators.empty()) {
    check(api::CreateCustomOpDomain::in(table)(kDomain, &domain.made));
    domain.operators = declare_all();
    for (Operator& op : domain.operators) {
      op.threads = threads;
      const OperatorTable* its_table = &op;
      check(api::CustomOpDomain_Add::in(table)(domain.made, reinterpret_cast<const OrtCustomOp*>(its_table)));
    }
  }
  return domain.made;
}

}  // namespace
}  // namespace modelport

extern "C" [[gnu::visibility("default")]] OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                                       const modelport::ApiBase* base) {
  using namespace modelport;
  const OrtApi* table = base->api_of_version(kApiVersion);
  if (!table) {
    const char* reason = "modelport's kernels need ONNX Runtime 1.17 or later";
    return api::CreateStatus::in(base->api_of_version(1))(ErrorCode::kInvalidArgument, reason);
  }
  return status_of(table, kDomain, [&] {
    check(api::AddCustomOpDomain::in(table)(options, domain_for(table, count_threads(table, options))));
  });
}
