// The block-quantisation kernel, for quantisation blocks that do not lie along the input's memory:
// two-dimensional blocks, columns, and the blocks of a transposed input. (The row kernel takes the
// others.) block_quant_plan.h plans it, block_quant_params.h defines the dimensions `u` and `v`,
// and torchops/_codegen/block_quant.py writes its functor. Here a "block" is a quantisation block.
//
// A thread holds a *thread tile* of 8 x 8 elements: one pack from each of 8 lines of the input. It
// finds their largest magnitudes, and merges those with the other threads' in shared memory. The
// functor then computes each block's scale, and gets the elements in packs that lie along the
// output, which may be the transposed direction.
#pragma once

#include "../../numeric/float4.h"
#include "../row_functor.h"
#include "../swizzle.h"
#include "block_quant_params.h"
#include "row_pack.cuh"

#ifdef __CUDACC__
#include "thread_group.cuh"
#endif

namespace torchops::detail::cuda {

template <class Traits, class ThreadGroup>
class ThreadTile {
  static constexpr int N = kThreadTileSide;
  using T = typename Traits::Input;
  template <class Element, int Count = N>
  using Line = RowPack<Element, Count, Traits::partial_packs,
                       Traits::partial_packs ? Access::adjacent : Access::aligned>;
  using Words = Raw<N * sizeof(T)>;
  static constexpr int words = sizeof(Words) / 4;
  // A thread tile lies in one block, or else each of its lines or columns lies in a different one.
  static constexpr int blocks_touched = Traits::spans_u && Traits::spans_v ? 1 : N;

 public:
  // A *part* is the output lines that are encoded together. If each line lies in a block of its
  // own, a part is one line, so that its store is in flight while the next scale is computed.
  // Otherwise it is the whole thread tile.
  static constexpr int lines_in_part =
      (Traits::transposes ? Traits::spans_u : Traits::spans_v) ? N : 1;
  static constexpr int pack_size = N, blocks_in_part = lines_in_part == 1 ? 1 : blocks_touched;

  // The cursor for one line of the output, which is one pack.
  struct Cursor {
    static constexpr int pack_size = N;

    const ThreadTile& tile;
    int line;

    template <class Wanted, int K>
    TORCHOPS_COLLECTIVE Pack<Wanted, N> load() const {
      Pack<Wanted, N> values;
      TORCHOPS_STATIC_FOR(e, N) values[e] = bit_cast<Pack<T, N>>(tile.values_[v(e)])[u(e)];
      return values;
    }

    // Expands a value for each of the part's blocks to one for each element of the line.
    template <class Value>
    TORCHOPS_COLLECTIVE Pack<Value, N> broadcast(
        const Pack<Value, blocks_in_part>& of_blocks) const {
      Pack<Value, N> values;
      TORCHOPS_STATIC_FOR(e, N) values[e] = of_blocks[e % blocks_in_part];
      return values;
    }

    template <int K>
    TORCHOPS_COLLECTIVE Pack<u64, N> positions() const {
      Pack<u64, N> result;
      TORCHOPS_STATIC_FOR(e, N) result[e] = tile.at(tile.params_.position, u(e), v(e));
      return result;
    }

    template <int K, class Out>
    TORCHOPS_COLLECTIVE void store(const Pack<Out, N>& values) const {
      if constexpr (Traits::pairs) write(pack_float4(values));
      else write(values);
    }

   private:
    TORCHOPS_COLLECTIVE int u(int e) const { return Traits::transposes ? line : e; }
    TORCHOPS_COLLECTIVE int v(int e) const { return Traits::transposes ? e : line; }

    template <class Out, int Count>
    TORCHOPS_COLLECTIVE void write(const Pack<Out, Count>& values) const {
      const BlockQuantParams& params = tile.params_;
      const i64 pitch = Traits::transposes ? params.data.u : params.data.v;
      const int left = Traits::transposes ? params.size_v - tile.v_ : params.size_u - tile.u_;
      const Line<Out, Count> to{tile.data_ + line * pitch, 1, left / (N / Count)};
      if (tile.has(u(0), v(0))) to.store(values);
    }
  };

  // The cursor for one part. Its packs have an element for each of the part's blocks: it loads
  // their largest magnitudes, and stores their scales.
  struct Part {
    const ThreadTile& tile;
    int first_line;
    u64 first_scale;

    template <class Wanted, int K>
    TORCHOPS_COLLECTIVE Pack<f32, blocks_in_part> load() const {
      Pack<f32, blocks_in_part> values;
      TORCHOPS_STATIC_FOR(b, blocks_in_part) values[b] = tile.abs_max_[first_line + b];
      return values;
    }

    template <class Body>
    TORCHOPS_COLLECTIVE void lines(const Body& body) const {
      TORCHOPS_STATIC_FOR(line, lines_in_part) {
        const Cursor io{tile, first_line + line};
        body(io);
      }
    }

    template <int K, class Scale>
    TORCHOPS_COLLECTIVE void store(const Pack<Scale, blocks_in_part>& scales) const {
      TORCHOPS_STATIC_FOR(b, blocks_in_part) {
        // The thread tile that begins a block writes its scale.
        const int block = first_line + b;
        if (tile.begins_block_ &&
            tile.has(Traits::spans_u ? 0 : block, Traits::spans_v ? 0 : block))
          *global_pointer<Scale>(first_scale + b * tile.scale_step()) = scales[b];
      }
    }
  };

  TORCHOPS_COLLECTIVE explicit ThreadTile(const BlockQuantParams& params) : params_(params) {
    const Division part = params.cluster_size.divide(ThreadGroup::block_index());
    const Division across = params.tiles_u.divide(part.quotient);
    const Division down = params.tiles_v.divide(across.quotient);
    matrix_ = params.matrices.divide(down.quotient);
    const u32 threads_v = ThreadGroup::num_threads() / Traits::threads_along_u;
    own_u_ = (ThreadGroup::group_rank() * Traits::threads_along_u +
              ThreadGroup::thread_rank() % Traits::threads_along_u) *
             N;
    own_v_ = ThreadGroup::thread_rank() / Traits::threads_along_u * N;
    u_ = across.remainder * ThreadGroup::groups_per_block() * Traits::threads_along_u * N + own_u_;
    v_ = (down.remainder * params.cluster_size.divisor + part.remainder) * threads_v * N + own_v_;
  }

  template <class F>
  TORCHOPS_COLLECTIVE void run(const F& f) {
    if (!has(0, 0)) values_ = repeat<N>(repeat<words>(0u));
    else read();
    reduce_abs_max();
    locate_results();
    f(*this);
  }

  // Loads an operand that is a single value for the whole launch.
  template <class Wanted, int K>
  TORCHOPS_COLLECTIVE Pack<Wanted, 1> load() const {
    const u64 address = optimisation_barrier(params_.uniform[K - BlockQuantParams::kUniform]);
    return bit_cast<Pack<Wanted, 1>>(load_aligned<true, sizeof(Wanted)>(address));
  }

  template <class Body>
  TORCHOPS_COLLECTIVE void parts(const Body& body) const {
    // The optimisation barriers make the address advance by one addition for each part. Otherwise
    // ptxas computes each address from the start.
    u64 scale = optimisation_barrier(scale_);
    TORCHOPS_STATIC_FOR(p, N / lines_in_part) {
      const Part part{*this, p * lines_in_part, scale};
      body(part);
      scale = optimisation_barrier(scale + scale_step());
    }
  }

 private:
  TORCHOPS_COLLECTIVE static int block_of(int u, int v) {
    return !Traits::spans_u ? u : !Traits::spans_v ? v : 0;
  }

  // Returns whether the thread tile's element (u, v) is inside the matrix. Without `partial_packs`,
  // either all of them are or none is.
  TORCHOPS_COLLECTIVE bool has(int u, int v) const {
    return u_ + Traits::partial_packs * u < params_.size_u &&
           v_ + Traits::partial_packs * v < params_.size_v;
  }

  TORCHOPS_COLLECTIVE u64 origin(const MatrixOperand& x) const {
    return x.address + matrix_.remainder * x.matrix[0] + matrix_.quotient * x.matrix[1];
  }

  TORCHOPS_COLLECTIVE u64 at(const MatrixOperand& x, int u, int v) const {
    return origin(x) + u_ * x.u + v_ * x.v + u * x.u + v * x.v;
  }

  TORCHOPS_COLLECTIVE void read() {
    const u64 first = at(params_.input, 0, 0);
    TORCHOPS_STATIC_FOR(v, N) {
      const Line<T> line{first + v * params_.input.v, sizeof(T), int(params_.size_u - u_)};
      values_[v] =
          !Traits::partial_packs || has(0, v) ? bit_cast<Words>(line.load()) : repeat<words>(0u);
    }
  }

  TORCHOPS_COLLECTIVE void locate_results() {
    const MatrixOperand &data = params_.data, &scale = params_.scale;
    data_ = origin(data) +
            (Traits::transposes ? u_ * data.u + (v_ >> Traits::pairs) : v_ * data.v + u_);
    const u32 block_u = u_ >> params_.shift_u, block_v = v_ >> params_.shift_v;
    begins_block_ = block_u << params_.shift_u == u_ && block_v << params_.shift_v == v_;
    scale_ = origin(scale) +
             (Traits::swizzles ? swizzle::of_row(block_u, 1, scale.u) + swizzle::of_column(block_v)
                               : block_u * scale.u + block_v * scale.v);
  }

  // Returns the bytes from the scale of one of the thread tile's blocks to that of the next.
  TORCHOPS_COLLECTIVE i64 scale_step() const {
    return Traits::swizzles ? swizzle::kPitch : Traits::spans_v ? params_.scale.u : params_.scale.v;
  }

  // Returns the elementwise maximum of two words of magnitudes. Magnitudes are ordered as their
  // bits are, with NaN greatest.
  TORCHOPS_COLLECTIVE static u32 packed_max(u32 a, u32 b) {
    if constexpr (sizeof(T) == 4) return max_of(a, b);
#if TORCHOPS_ARCH
    else return __vmaxu2(a, b);
#else
    else return max_of(a & 0xffff, b & 0xffff) | max_of(a >> 16, b >> 16) << 16;
#endif
  }

  // Returns the bits of this thread's largest magnitude in each block that it touches.
  TORCHOPS_COLLECTIVE Pack<u32, blocks_touched> thread_abs_max() const {
    constexpr u32 magnitudes = sizeof(T) == 4 ? 0x7fffffff : 0x7fff7fff;
    Pack<u32, blocks_touched> found = repeat<blocks_touched>(0u);
    TORCHOPS_STATIC_FOR(v, N) {
      TORCHOPS_STATIC_FOR(w, words) {
        u32& word = found[block_of(w * N / words, v)];
        word = packed_max(word, values_[v][w] & magnitudes);
      }
    }
    // Each word holds two maxima. They belong to one block, or else to two neighbouring ones.
    if constexpr (sizeof(T) == 2) {
      TORCHOPS_STATIC_FOR(s, blocks_touched) {
        if (Traits::spans_u) found[s] = max_of(found[s] & 0xffff, found[s] >> 16);
        else if (s % 2) found[s] = found[s - 1] >> 16, found[s - 1] &= 0xffff;
      }
    }
    return found;
  }

  // Finds each block's largest magnitude by atomic max on its slot in shared memory. In a cluster,
  // each thread block then merges its slots into a second set of slots in every thread block.
  TORCHOPS_COLLECTIVE void reduce_abs_max() {
    u32* slots = reinterpret_cast<u32*>(ThreadGroup::template shared<kMaxAbsMaxSlots / 2>());
    const u32 thread =
        ThreadGroup::group_rank() * ThreadGroup::num_threads() + ThreadGroup::thread_rank();
    const u32 threads = ThreadGroup::groups_per_block() * ThreadGroup::num_threads(),
              count = params_.slots;
    for (u32 s = thread; s < count * (1 + Traits::clustered); s += threads) slots[s] = 0;
    if constexpr (Traits::clustered) ThreadGroup::sync_cluster();
    else ThreadGroup::sync_block();

    const u32 place_u = own_u_ >> params_.shift_u, place_v = own_v_ >> params_.shift_v;
    const u32 first =
        Traits::spans_v ? place_v * params_.pitch + place_u : place_u * params_.pitch + place_v;
    const Pack<u32, blocks_touched> own = thread_abs_max();
    TORCHOPS_STATIC_FOR(s, blocks_touched) ThreadGroup::atomic_max(slots + first + s, own[s]);
    ThreadGroup::sync_block();
    if constexpr (Traits::clustered) {
      for (u32 job = thread; job < count * params_.cluster_size.divisor; job += threads) {
        const Division divided = params_.cluster_size.divide(job);
        ThreadGroup::atomic_max(slots + count + divided.quotient, slots[divided.quotient],
                                divided.remainder);
      }
      ThreadGroup::sync_cluster();
      slots += count;
    }
    TORCHOPS_STATIC_FOR(s, blocks_touched)
      abs_max_[s] = convert<f32>(bit_cast<T>(Unsigned<sizeof(T)>(slots[first + s])));
  }

  const BlockQuantParams& params_;
  Division matrix_;
  u32 own_u_, own_v_;  // The thread tile starts here within its thread block's tile,
  u32 u_, v_;          // and here within the matrix.
  u64 data_, scale_;
  bool begins_block_;
  Pack<Words, N> values_;
  Pack<f32, blocks_touched> abs_max_;
};

}  // namespace torchops::detail::cuda
