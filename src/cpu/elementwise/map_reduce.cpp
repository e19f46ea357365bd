// Element-wise map-reduce, a block of a few kilobytes at a time.
//
// A functor's loop sees only contiguous operands of the wide type. Those that are already so are
// used in place. The others are staged in the thread's tile: broadcast ones only when they change.
//
// Summed results are first added element by element, block upon block, whichever axes they lack.
// Every so often that block of sums is folded along its own summed axes into float64 totals.
//
// A task is one block of the axes that sums keep, with all the blocks that add to it. If that makes
// few tasks, they are cut into chunks, whose totals meet in the scratch and are added in order.

#include "core/tensor/storage.h"
#include "cpu/elementwise/blocks.h"
#include "cpu/elementwise/functors.h"
#include "cpu/kernels.h"
#include "cpu/strided.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

constexpr int64_t kBlocksPerFold = 64;
constexpr int64_t kEnoughTasks = 64, kMinBlocksPerChunk = 16;
// Buffers are this much more than a block apart, so that they fall in different sets of the cache.
constexpr int64_t kBufferGap = 320;

// The scratch that the totals of one chunk take.
size_t chunk_bytes(const MapReduce& s, const Blocks& blocks) {
  return blocks.counts[0] * s.functor->summed.size() * blocks.sums() * sizeof(double);
}

int64_t chunk_count(const MapReduce& s, const Blocks& blocks, size_t scratch_size) {
  const int64_t wanted =
      std::min(kEnoughTasks / blocks.counts[0], blocks.counts[1] / kMinBlocksPerChunk);
  return wanted < 2 ? 1 : std::clamp<int64_t>(scratch_size / chunk_bytes(s, blocks), 1, wanted);
}

// totals[r] += the sum of row r. It reads up to a vector past the last row.
template <class W, class Total>
void add_row_sums(const W* values, int64_t rows, int64_t length, Total* totals) {
  constexpr int kCount = kLanes<W>;
  Vector<W> lane;
  for (int i = 0; i < kCount; ++i) lane[i] = i;
  const int64_t whole = (length - 1) / kCount * kCount;
  const auto in_tail = lane < W(int(length - whole));
  for (int64_t row = 0; row < rows; ++row, values += length) {
    Vector<W> sum = in_tail ? load(values + whole) : Vector<W>{};
    int64_t i = 0;
    for (; i + 4 * kCount <= whole; i += 4 * kCount) {
      sum += (load(values + i) + load(values + i + kCount)) +
             (load(values + i + 2 * kCount) + load(values + i + 3 * kCount));
    }
    for (; i < whole; i += kCount) sum += load(values + i);
    totals[row] += sum_of_lanes(sum);
  }
}

// Adds a block of sums to the totals: along its rows if `across`, or else down its columns.
template <class W, class Total>
[[gnu::noinline]] void add_sums(const W* sums, int64_t rows, int64_t columns, bool across,
                                Total* __restrict totals) {
  if (across) return add_row_sums(sums, rows, columns, totals);
  for (int64_t row = 0; row < rows; ++row, sums += columns) {
    for (int64_t column = 0; column < columns; ++column) totals[column] += sums[column];
  }
}

// One thread's walk over blocks.
template <class T>
class Walker {
  using W = Wide<T>;

 public:
  using Total = std::conditional_t<std::is_integral_v<T>, T, double>;

  [[gnu::noinline]] Walker(const MapReduce& map_reduce, const Blocks& blocks, void* const* data,
                           std::byte* tile)
      : s_(map_reduce),
        blocks_(blocks),
        data_(data),
        tile_(tile),
        buffer_bytes_(blocks.max_bytes() + kBufferGap),
        loop_(loop_of<W>(*map_reduce.functor)),
        first_mapped_(map_reduce.functor->inputs.size()),
        first_summed_(first_mapped_ + map_reduce.functor->mapped.size()),
        count_(first_summed_ + map_reduce.functor->summed.size()) {
    int64_t bytes = (first_summed_ - first_mapped_) * sizeof(T);
    for (int a = 0; a < map_reduce.shape.rank; ++a) bytes *= map_reduce.shape[a];
    // A result that is also an input has been read anyway.
    may_stream_ = bytes >= kStreamBytes &&
                  std::find_first_of(data, data + first_mapped_, data + first_mapped_,
                                     data + first_summed_) == data + first_mapped_;
  }
  ~Walker() {
    if (may_stream_) end_streaming();
  }

  void seek(int64_t kept) { blocks_.seek(origin_, false, kept); }
  void advance() { blocks_.advance(origin_, false); }
  int64_t total_count() const { return (count_ - first_summed_) * blocks_.sums(); }
  Total* own_totals() const { return reinterpret_cast<Total*>(buffer(kMaxOperands)); }

  // Applies the functor to a range of the blocks along the summed axes, and totals its sums.
  void run(Range<int64_t> summed, Total* totals) {
    std::fill_n(totals, total_count(), Total{});
    blocks_.seek(origin_, true, summed.begin);
    int64_t unfolded = 0;
    for (int64_t i = summed.size(); i > 0; --i, blocks_.advance(origin_, true)) {
      if (i % 1024 == 0 && should_stop()) return;
      const Size size = current_size();
      if (unfolded == kBlocksPerFold || (unfolded && size != size_)) {
        fold(totals);
        unfolded = 0;
      }
      size_ = size;
      apply(unfolded++);
    }
    fold(totals);
  }

  void write_sums(const Total* totals) {
    blocks_.seek(origin_, true, 0);
    size_ = current_size();
    if (blocks_.is_summed(blocks_.row_axis)) size_.rows = 1;
    if (blocks_.is_summed(blocks_.column_axis)) size_.columns = 1;
    for (int i = first_summed_; i < count_; ++i, totals += blocks_.sums()) {
      std::copy_n(totals, size_.rows * size_.columns, buffer(i));
      write(i, offset(i));
    }
  }

 private:
  struct Size {
    int64_t rows, columns;
    bool operator==(const Size&) const = default;
  };

  Size current_size() const {
    const int row = blocks_.row_axis, column = blocks_.column_axis;
    return {row < 0 ? 1 : std::min(blocks_.rows, blocks_.size(row) - origin_[row]),
            std::min(blocks_.columns, blocks_.size(column) - origin_[column])};
  }
  W* buffer(int i) const { return reinterpret_cast<W*>(tile_ + i * buffer_bytes_); }
  int64_t row_stride(int i) const { return blocks_.stride(i, blocks_.row_axis); }
  int64_t column_stride(int i) const { return blocks_.stride(i, blocks_.column_axis); }
  int64_t offset(int i) const {
    int64_t sum = 0;
    for (int a = 0; a < s_.shape.rank; ++a) sum += origin_[a] * s_.strides[i][a];
    return sum;
  }
  char letter(int i) const {
    return i < first_mapped_   ? s_.functor->inputs[i]
           : i < first_summed_ ? s_.functor->mapped[i - first_mapped_]
                               : s_.functor->summed[i - first_summed_];
  }
  bool accumulates(int i) const {
    return i >= first_mapped_ && s_.accumulate >> (i - first_mapped_) & 1;
  }
  Storage storage(int i) const { return {bool(s_.swapped >> i & 1), bool(s_.unaligned >> i & 1)}; }
  bool works_in_place(int i) const {
    return (letter(i) == 'w' || (letter(i) == 'd' && std::is_same_v<T, W>)) && !accumulates(i) &&
           storage(i).is_native() && column_stride(i) == 1 &&
           (size_.rows == 1 || row_stride(i) == size_.columns);
  }

  // Calls visit(an element's offset in the operand, its place in the buffer) over the block.
  [[gnu::cold, gnu::noinline]] void for_each_element(int i, int64_t first, auto visit) const {
    W* staged = buffer(i);
    for (int64_t row = 0; row < size_.rows; ++row, first += row_stride(i)) {
      const int64_t columns = size_.columns, stride = column_stride(i);
      for (int64_t column = 0; column < columns; ++column)
        visit(first + column * stride, *staged++);
    }
  }

  void read(int i, int64_t at) {
    const Size held = staged_[i].size;
    if (staged_[i].at == at &&
        (held == size_ || (size_.rows == 1 && size_.columns <= held.columns)))
      return;
    staged_[i] = {at, size_};
    const auto from = [&]<class U>() {
      if (const Storage stored = storage(i); !stored.is_native()) {
        return for_each_element(i, at, [stored, data = data_[i]](int64_t offset, W& to) {
          to = widen(stored.read<U>(data, offset));
        });
      }
      copy_strided(
          static_cast<const U*>(data_[i]) + at, buffer(i),
          {{size_.rows, row_stride(i), size_.columns}, {size_.columns, column_stride(i), 1}});
    };
    if constexpr (std::is_floating_point_v<W>) {
      if (letter(i) == 'i') return from.template operator()<int64_t>();
    }
    letter(i) == 'w' ? from.template operator()<W>() : from.template operator()<T>();
  }

  // Whether results i and i + 1 take turns in memory, as the parts of complex numbers do.
  bool interleave(int i, const int64_t* at) const {
    return i + 1 < first_summed_ && !(s_.swapped | s_.unaligned) && column_stride(i) == 2 &&
           column_stride(i + 1) == 2 && letter(i) == 'd' && letter(i + 1) == 'd' &&
           accumulates(i) == accumulates(i + 1) && row_stride(i) == row_stride(i + 1) &&
           static_cast<T*>(data_[i]) + at[i] + 1 == static_cast<T*>(data_[i + 1]) + at[i + 1];
  }

  // Writes `count` results, which must interleave if there are two.
  [[gnu::noinline]] void write(int i, int64_t at, int count = 1) const {
    const auto to = [&]<class U>(U* data) {
      if (const Storage stored = storage(i); !stored.is_native()) {
        return for_each_element(
            i, at, [stored, data, adds = accumulates(i)](int64_t offset, W from) {
              stored.write<U>(data, offset,
                              narrow<U>(adds ? from + widen(stored.read<U>(data, offset)) : from));
            });
      }
      copy_strided(buffer(i), data + at,
                   {{size_.rows, size_.columns, row_stride(i)},
                    {size_.columns, 1, column_stride(i)},
                    {count, buffer_bytes_ / int64_t{sizeof(W)}, 1}},
                   accumulates(i));
    };
    letter(i) == 'w' ? to(static_cast<W*>(data_[i])) : to(static_cast<T*>(data_[i]));
  }

  void apply(bool adding) {
    W* operands[kMaxOperands];
    int64_t at[kMaxOperands];
    for (int i = 0; i < count_; ++i) {
      operands[i] = buffer(i);
      if (i >= first_summed_) continue;
      at[i] = offset(i);
      if (works_in_place(i)) {
        operands[i] = static_cast<W*>(data_[i]) + at[i];
      } else if (i < first_mapped_) {
        read(i, at[i]);
      }
    }

    const int64_t length = size_.rows * size_.columns, rest = length % kLanes<W>,
                  whole = length - rest;
    bool streaming = may_stream_;
    for (int i = first_mapped_; streaming && i < first_summed_; ++i)
      streaming =
          operands[i] != buffer(i) && starts_line(operands[i]) && starts_line(operands[i] + length);
    loop_(operands, whole, s_.constants, adding, streaming);
    if (rest) {
      // Buffers have room for a last whole vector. Operands in place borrow it.
      W* tails[kMaxOperands];
      for (int i = 0; i < count_; ++i) tails[i] = buffer(i) + whole;
      for (int i = 0; i < first_mapped_; ++i) {
        if (operands[i] == buffer(i)) continue;
        std::copy_n(operands[i] + whole, rest, tails[i]);
        staged_[i].size = {};
      }
      loop_(tails, kLanes<W>, s_.constants, adding, false);
      for (int i = first_mapped_; i < first_summed_; ++i) {
        if (operands[i] != buffer(i)) std::copy_n(tails[i], rest, operands[i] + whole);
      }
    }

    for (int i = first_mapped_, count; i < first_summed_; i += count) {
      count = interleave(i, at) ? 2 : 1;
      if (operands[i] == buffer(i)) write(i, at[i], count);
    }
  }

  void fold(Total* totals) const {
    const bool down = blocks_.is_summed(blocks_.row_axis),
               across = blocks_.is_summed(blocks_.column_axis);
    const auto [rows, columns] = down == across ? Size{1, size_.rows * size_.columns} : size_;
    for (int i = first_summed_; i < count_; ++i, totals += blocks_.sums()) {
      add_sums(buffer(i), rows, columns, across, totals);
    }
  }

  const MapReduce& s_;
  const Blocks& blocks_;
  void* const* data_;
  std::byte* tile_;
  int64_t buffer_bytes_;
  FunctorLoop<W> loop_;
  int first_mapped_, first_summed_, count_;
  bool may_stream_;
  int64_t origin_[kMaxRank];
  Size size_;
  struct {
    int64_t at;
    Size size;
  } staged_[kMaxOperands] = {};  // what each input's buffer holds
};

template <class T>
void run(const MapReduce& s, void* const* data, size_t scratch_size, std::byte* scratch) {
  using Total = Walker<T>::Total;
  const Blocks blocks(s);
  const auto [kept, summed] = blocks.counts;
  const int64_t chunks = chunk_count(s, blocks, scratch_size);
  const double block_cost =
      10 + 0.025 * sizeof(Wide<T>) * blocks.rows * blocks.columns * (s.functor->inputs.size() + 1);
  Total* const partial = reinterpret_cast<Total*>(scratch);

  if (chunks > 1) {
    parallel_for(kept * chunks, block_cost * summed / chunks,
                 [&](int64_t begin, int64_t end, std::byte* tile) {
                   Walker<T> walker(s, blocks, data, tile);
                   for (int64_t task = begin; task < end; ++task) {
                     const int64_t chunk = task % chunks;
                     walker.seek(task / chunks);
                     walker.run({summed * chunk / chunks, summed * (chunk + 1) / chunks},
                                partial + task * walker.total_count());
                   }
                 });
  }
  parallel_for(kept, chunks > 1 ? 0.2 * chunks * blocks.sums() : block_cost * summed,
               [&](int64_t begin, int64_t end, std::byte* tile) {
                 Walker<T> walker(s, blocks, data, tile);
                 const int64_t count = walker.total_count();
                 walker.seek(begin);
                 for (int64_t task = begin; task < end; ++task, walker.advance()) {
                   Total* totals =
                       chunks > 1 ? partial + task * chunks * count : walker.own_totals();
                   if (chunks == 1) walker.run({0, summed}, totals);
                   for (int64_t chunk = 1; chunk < chunks; ++chunk) {
                     add_sums(totals + chunk * count, 1, count, false, totals);
                   }
                   if (count) walker.write_sums(totals);
                 }
               });
}

}  // namespace

size_t map_reduce_scratch_size(const MapReduce& s, size_t limit) {
  const Blocks blocks(s);
  const int64_t chunks = chunk_count(s, blocks, limit);
  return chunks > 1 ? chunks * chunk_bytes(s, blocks) : 0;
}

void map_reduce(const MapReduce& s, void* const* operands, size_t scratch_size,
                const Context& context) {
  with_type(s.dtype, [&]<class T>() { run<T>(s, operands, scratch_size, context.scratch); });
}

}  // namespace pyconv::cpu::PYCONV_ISA
