// The operators PagedWrite and PagedAttention, for a KV cache in pages, in which each sequence has its own length.
//
// The pool is [pages, items]. From the item `place` on, a page has for each of a layer's heads kPagePositions keys and
// then as many values. A page table is [batch, pages], and the lengths, [batch], count the new positions too.
// A query's arithmetic depends on its own keys alone: not on the batch, nor on how many positions a call takes.
#include "cached_attention.h"
#include "operators.h"
#include "scratch.h"

namespace modelport {
namespace {

constexpr int64_t kPartKeys = 8 * kPagePositions;  // A task's. Parts begin at multiples of this.
constexpr int64_t kBlockQueries = 32;              // So many positions are attended for at a time.

struct Layout {
  explicit Layout(const Attributes& attributes)
      : place(attributes.integer("place", 0)),
        heads(attributes.integer("key_heads", 1, kLargestHead)),
        size(attributes.integer("size", 1, kLargestHead)),
        value_size(attributes.integer("value_size", 1, kLargestHead)) {}

  int64_t head_items() const { return kPagePositions * (size + value_size); }

  const int64_t place, heads, size, value_size;
};

// The pool, the page table and the lengths, which are a call's inputs from `index` on.
class Pages {
 public:
  Pages(const Call& call, size_t index, const Layout& layout, Precision precision)
      : pool_(call.input(index, cache_type(precision))),
        table_(call.input(index + 1, Element::kInt64)),
        lengths_(call.input(index + 2, Element::kInt64)),
        layout_(layout),
        item_bytes_(item_bytes(precision)) {
    require(pool_.shape.size() == 2 && layout.place + layout.heads * layout.head_items() <= pool_.shape[1],
            "a page is too small for its heads");
    require(table_.shape.size() == 2 && lengths_.shape == Sizes{table_.shape[0]}, "each sequence must have a length");
    for (int64_t sequence = 0; sequence < batch(); sequence++) {
      require(length(sequence) >= 0 && length(sequence) <= table_.shape[1] * kPagePositions,
              "a sequence is longer than its pages");
      const int64_t *first = numbers(sequence), *end = first + divide_up(length(sequence), kPagePositions);
      require(std::all_of(first, end, [&](int64_t page) { return page >= 0 && page < pool_.shape[0]; }),
              "a page lies outside the pool");
    }
  }

  int64_t batch() const { return table_.shape[0]; }
  int64_t length(int64_t sequence) const { return lengths_.as<int64_t>()[sequence]; }

  void require_lengths(int64_t shortest, int64_t longest) const {
    for (int64_t sequence = 0; sequence < batch(); sequence++) {
      require(length(sequence) >= shortest && length(sequence) <= longest, "a length does not fit the call");
    }
  }

  // The caller lends the pool to be written in place.
  uint8_t* key(int64_t sequence, int64_t head, int64_t position) const {
    return at(sequence, head, position, position % kPagePositions * layout_.size);
  }

  uint8_t* value(int64_t sequence, int64_t head, int64_t position) const {
    return at(sequence, head, position, kPagePositions * layout_.size + position % kPagePositions * layout_.value_size);
  }

 private:
  const int64_t* numbers(int64_t sequence) const { return table_.as<int64_t>() + sequence * table_.shape[1]; }

  uint8_t* at(int64_t sequence, int64_t head, int64_t position, int64_t item) const {
    const int64_t page = numbers(sequence)[position / kPagePositions];
    const int64_t items = page * pool_.shape[1] + layout_.place + head * layout_.head_items() + item;
    return const_cast<uint8_t*>(pool_.as<uint8_t>()) + items * item_bytes_;
  }

  const Tensor pool_, table_, lengths_;
  const Layout& layout_;
  const int64_t item_bytes_;
};

// Its output is the lengths again. The layer's attention reads them from there, and so runs after it.
class PagedWrite : public Kernel {
 public:
  PagedWrite(const Attributes& attributes, Precision precision)
      : precision_(precision), layout_(attributes), offsets_(attributes.integers("offsets", 2, 0)) {}

  void run(const Call& call) const override {
    const Pages pages(call, 4, layout_, precision_);
    const int64_t batch = pages.batch(), heads = layout_.heads, size = layout_.size, value_size = layout_.value_size;
    const Operand keys = read_operand(call.input(0), batch, offsets_[0], heads * size);
    const Operand values = read_operand(call.input(1), batch, offsets_[1], heads * value_size);
    require(keys.length == values.length, "there must be a value for each key");
    pages.require_lengths(keys.length, kLargestSize);
    const Rotary rotary(call, 2, batch, keys.length, size);
    auto* lengths = reinterpret_cast<int64_t*>(call.output(0, {batch}));
    for (int64_t sequence = 0; sequence < batch; sequence++) lengths[sequence] = pages.length(sequence);

    const double work = static_cast<double>(batch * heads) * static_cast<double>(keys.length * size);
    call.share(batch * heads, work / 4, [&](int64_t number) {
      const int64_t sequence = number / heads, head = number % heads, filled = pages.length(sequence) - keys.length;
      auto* turned = reinterpret_cast<float*>(scratch(Use::kInner, 4 * size));
      for (int64_t row = 0; row < keys.length; row++) {
        path_.rotate(keys.at(sequence, row, head * size), size, rotary.at(sequence, row), turned);
        write_row(path_, precision_, turned, size, pages.key(sequence, head, filled + row));
        write_row(path_, precision_, values.at(sequence, row, head * value_size), value_size,
                  pages.value(sequence, head, filled + row));
      }
    });
  }

 private:
  const Path& path_ = choose_path();
  const Precision precision_;
  const Layout layout_;
  const Sizes offsets_;
};

// The bias is as wide as the longest sequence, and each sequence's own keys are its last columns.
class PagedAttention : public Kernel {
 public:
  PagedAttention(const Attributes& attributes, Precision precision)
      : precision_(precision),
        layout_(attributes),
        heads_(attributes.integer("heads", 1, kLargestHead)),
        offset_(attributes.integers("offsets", 1, 0)[0]),
        scale_(attributes.number("scale")),
        is_guarded_(attributes.integer("guarded", 0, 1)) {
    require(heads_ % layout_.heads == 0, "the keys' heads do not divide the queries' heads");
  }

  void run(const Call& call) const override {
    const Pages pages(call, 3, layout_, precision_);
    const Operand queries = read_operand(call.input(0), pages.batch(), offset_, heads_ * layout_.size);
    const Rotary rotary(call, 1, pages.batch(), queries.length, layout_.size);
    const Tensor terms = call.input(6);
    const int64_t width = terms.shape.empty() ? kLargestSize : terms.shape.back();
    pages.require_lengths(1, width);
    const Bias bias = read_bias(terms, {pages.batch(), heads_, queries.length, width});
    float* result = call.output(0, {pages.batch(), queries.length, heads_ * layout_.value_size});
    const Operands operands{pages, rotary, queries, bias, width, result};
    const int64_t positions = pages.batch() * queries.length;
    for (int64_t first = 0; first < positions; first += kBlockQueries) {
      attend(call, operands, {first, least(positions, first + kBlockQueries)});
    }
  }

 private:
  struct Operands {
    const Pages& pages;
    const Rotary& rotary;
    Operand queries;
    Bias bias;
    int64_t width;
    float* result;
  };

  // One position of the heads that share keys. It sees the keys from `start` to `end`, and has the results from `slot`.
  struct Query {
    int64_t position, key_head;
    const float* bias;
    int64_t start, end, slot;

    int64_t first_part() const { return start / kPartKeys; }
    int64_t parts() const { return divide_up(end, kPartKeys) - first_part(); }
  };

  struct Task {
    int64_t query, part;
  };

  int64_t group() const { return heads_ / layout_.heads; }

  std::vector<Query> list_queries(const Operands& given, Range positions) const {
    std::vector<Query> queries;
    int64_t slot = 0;
    for (int64_t key_head = 0; key_head < layout_.heads; key_head++) {
      for (int64_t position = positions.first; position < positions.end; position++) {
        const int64_t sequence = position / given.queries.length, length = given.pages.length(sequence);
        const float* row = given.bias.at(sequence, key_head * group(), position % given.queries.length);
        const float* own = row ? row + given.width - length : nullptr;
        const auto [start, end] = seen_keys(own, given.bias.head_stride, group(), length);
        queries.push_back({position, key_head, own, start - start % kPagePositions, end, slot});
        slot += queries.back().parts();
      }
    }
    return queries;
  }

  // Those that read the same keys follow each other, so that they find them in the CPU's cache.
  std::vector<Task> list_tasks(const std::vector<Query>& queries, int64_t positions) const {
    int64_t parts = 0;
    for (const Query& query : queries) parts = most(parts, query.first_part() + query.parts());
    std::vector<Task> tasks;
    for (int64_t key_head = 0; key_head < layout_.heads; key_head++) {
      for (int64_t part = 0; part < parts; part++) {
        for (int64_t number = key_head * positions; number < (key_head + 1) * positions; number++) {
          const Query& query = queries[static_cast<size_t>(number)];
          if (part >= query.first_part() && part * kPartKeys < query.end) tasks.push_back({number, part});
        }
      }
    }
    return tasks;
  }

  void attend(const Call& call, const Operands& given, Range positions) const {
    const std::vector<Query> queries = list_queries(given, positions);
    const std::vector<Task> tasks = list_tasks(queries, positions.size());
    const auto count = static_cast<int64_t>(queries.size()), slots = static_cast<int64_t>(tasks.size()) * group();
    const int64_t size = layout_.size, value_size = layout_.value_size, length = given.queries.length;
    const int64_t turned_floats = count * group() * size;
    uint8_t* memory = scratch(Use::kOuter, 4 * (turned_floats + slots * value_size) + slots * sizeof(Softmax));
    auto *turned = reinterpret_cast<float*>(memory), *mixed = turned + turned_floats;
    auto* found = reinterpret_cast<Softmax*>(mixed + slots * value_size);

    int64_t keys = 0;
    for (int64_t number = 0; number < count * group(); number++) {
      const Query& query = queries[static_cast<size_t>(number / group())];
      const int64_t sequence = query.position / length, row = query.position % length;
      const int64_t head = query.key_head * group() + number % group();
      path_.rotate(given.queries.at(sequence, row, head * size), size, given.rotary.at(sequence, row),
                   turned + number * size);
      keys += query.end - query.start;
    }
    const double work = static_cast<double>(keys) * static_cast<double>(size + value_size) / 8;
    call.share(static_cast<int64_t>(tasks.size()), work, [&](int64_t number) {
      const Task& task = tasks[static_cast<size_t>(number)];
      const Query& query = queries[static_cast<size_t>(task.query)];
      const int64_t first = most(query.start, task.part * kPartKeys);
      const int64_t end = least(query.end, (task.part + 1) * kPartKeys), sequence = query.position / length;
      CachedHead pages[kPartKeys / kPagePositions];
      for (int64_t at = first; at < end; at += kPagePositions) {
        pages[(at - first) / kPagePositions] = {given.pages.key(sequence, query.key_head, at),
                                                given.pages.value(sequence, query.key_head, at), size, value_size,
                                                precision_ != Precision::kFp32};
      }
      const int64_t slot = (query.slot + task.part - query.first_part()) * group();
      const Queries some{turned + task.query * group() * size,
                         group(),
                         0,
                         end - first,
                         scale_,
                         query.bias ? query.bias + first : nullptr,
                         given.bias.head_stride,
                         is_guarded_,
                         mixed + slot * value_size,
                         0};
      path_.attend_paged(pages, some, found + slot);
    });
    call.share(count * group(), static_cast<double>(slots * value_size) / 2, [&](int64_t number) {
      const Query& query = queries[static_cast<size_t>(number / group())];
      const int64_t slot = query.slot * group() + number % group(), head = query.key_head * group() + number % group();
      join_parts({found + slot, mixed + slot * value_size, query.parts(), group()}, value_size, is_guarded_,
                 given.result + (query.position * heads_ + head) * value_size);
    });
  }

  const Path& path_ = choose_path();
  const Precision precision_;
  const Layout layout_;
  const int64_t heads_, offset_;
  const float scale_;
  const bool is_guarded_;
};

}  // namespace

Kernel* make_paged_write(const Attributes& attributes, Precision precision) {
  return new PagedWrite(attributes, precision);
}

Kernel* make_paged_attention(const Attributes& attributes, Precision precision) {
  return new PagedAttention(attributes, precision);
}

}  // namespace modelport
