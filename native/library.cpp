// The entry point that ONNX Runtime calls, and the list of operators.
#include <cstdio>
#include <memory>
#include <string>

#include "operators.h"

namespace modelport {
namespace {

constexpr const char* kDomain = "ai.modelport";
// Bundles hold these operators. A change to what one computes takes a new version, beside which the old one stays.
constexpr int kVersion = 1;

using Make = Kernel* (*)(const Attributes&, Precision);

struct Operator : OperatorTable {
  std::string title;
  Make make;
  Precision precision;
  std::vector<Element> inputs;
  size_t outputs;
  Element result;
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
  return status_of(node.table, node.op.title.c_str(), [&] { node.kernel->run(Call(node.table, context)); });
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
  op.input_presence = op.output_presence = [](Self, size_t) { return Presence::kRequired; };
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
  auto add_cache = [&](Precision precision, const std::string& ending) {
    const Element held = cache_type(precision), count = Element::kInt64;
    all.push_back(declare("CacheWrite" + ending, make_cache_write, precision,
                          {kFloat, kFloat, kFloat, kFloat, held, held, count}, 2, held));
    all.push_back(declare("CacheAttention" + ending, make_cache_attention, precision,
                          {kFloat, kFloat, kFloat, held, held, count, kFloat}));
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

// Sessions point into the domain without owning it, so it is made once and never freed.
OrtCustomOpDomain* make_domain(const OrtApi* table) {
  static const auto* operators = new std::vector<Operator>(declare_all());
  OrtCustomOpDomain* domain = nullptr;
  if (OrtStatus* status = api::CreateCustomOpDomain::in(table)(kDomain, &domain)) throw RuntimeError{status};
  for (const OperatorTable& op : *operators) {
    const auto* custom = reinterpret_cast<const OrtCustomOp*>(&op);
    if (OrtStatus* status = api::CustomOpDomain_Add::in(table)(domain, custom)) throw RuntimeError{status};
  }
  return domain;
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
    static OrtCustomOpDomain* const domain = make_domain(table);
    if (OrtStatus* status = api::AddCustomOpDomain::in(table)(options, domain)) throw RuntimeError{status};
  });
}
