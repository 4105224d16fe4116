// The GPU's walk over the blocks of a matrix that do not lie along its input's memory: those of two
// dimensions, of columns, and of a transposed input. block_plan.h says how threads share them.
//
// A thread holds 8 packs from 8 lines of the input. It finds their largest magnitudes, and merges
// them with the other threads' in shared memory. The functor then finds each block's scale, and
// gets the elements in packs that lie along the output, which may be the other way.
#pragma once

#include "../../numeric/float4.h"
#include "../swizzle.h"
#include "../uses.h"
#include "block_geometry.h"
#include "row_pieces.cuh"

#ifdef __CUDACC__
#include "team.cuh"
#endif

namespace torchops::detail::cuda {

template <class Hints, class Team>
class Square {
  static constexpr int N = kSquareSide;
  using T = typename Hints::Input;
  template <class Element, int Lanes = N>
  using Line =
      PackAt<Element, Lanes, Hints::ragged, Hints::ragged ? Access::adjacent : Access::aligned>;
  using Words = Raw<N * sizeof(T)>;
  static constexpr int words = sizeof(Words) / 4;
  // The blocks that a square has a share in: one, or one for each of its lines or columns.
  static constexpr int shares = Hints::spans_u && Hints::spans_v ? 1 : N;

 public:
  // The lines that are encoded together: one, if each lies in a block of its own, so that its store
  // is under way while the next scale is found. And the blocks that those have a share in.
  static constexpr int lines_in_part =
      (Hints::transposes ? Hints::spans_u : Hints::spans_v) ? N : 1;
  static constexpr int lanes = N, blocks_in_part = lines_in_part == 1 ? 1 : shares;

  // One line of the output.
  struct Cursor {
    static constexpr int lanes = N;

    const Square& square;
    int line;

    template <class Wanted, int K>
    TORCHOPS_TEAM Pack<Wanted, N> load() const {
      Pack<Wanted, N> values;
      TORCHOPS_EACH_LANE(e, N) values[e] = bit_cast<Pack<T, N>>(square.held_[v(e)])[u(e)];
      return values;
    }

    // From a value for each block to one for each element.
    template <class Value>
    TORCHOPS_TEAM Pack<Value, N> spread(const Pack<Value, blocks_in_part>& of_blocks) const {
      Pack<Value, N> values;
      TORCHOPS_EACH_LANE(e, N) values[e] = of_blocks[e % blocks_in_part];
      return values;
    }

    template <int K>
    TORCHOPS_TEAM Pack<u64, N> positions() const {
      Pack<u64, N> result;
      TORCHOPS_EACH_LANE(e, N) result[e] = square.at(square.blocks_.position, u(e), v(e));
      return result;
    }

    template <int K, class Out>
    TORCHOPS_TEAM void store(const Pack<Out, N>& values) const {
      if constexpr (Hints::pairs) write(paired(values));
      else write(values);
    }

   private:
    TORCHOPS_TEAM int u(int e) const { return Hints::transposes ? line : e; }
    TORCHOPS_TEAM int v(int e) const { return Hints::transposes ? e : line; }

    template <class Out, int Lanes>
    TORCHOPS_TEAM void write(const Pack<Out, Lanes>& values) const {
      const Blocks& blocks = square.blocks_;
      const i64 pitch = Hints::transposes ? blocks.data.u : blocks.data.v;
      const int left = Hints::transposes ? blocks.size_v - square.v_ : blocks.size_u - square.u_;
      const Line<Out, Lanes> to{square.data_ + line * pitch, 1, left / (N / Lanes)};
      if (square.has(u(0), v(0))) to.store(values);
    }
  };

  // A cursor too, with a lane for each of its blocks.
  struct Part {
    const Square& square;
    int first_line;
    u64 first_scale;

    template <class Wanted, int K>
    TORCHOPS_TEAM Pack<f32, blocks_in_part> load() const {
      Pack<f32, blocks_in_part> values;
      TORCHOPS_EACH_LANE(b, blocks_in_part) values[b] = square.largest_[first_line + b];
      return values;
    }

    template <class Body>
    TORCHOPS_TEAM void lines(const Body& body) const {
      TORCHOPS_EACH_LANE(line, lines_in_part) {
        const Cursor io{square, first_line + line};
        body(io);
      }
    }

    template <int K, class Scale>
    TORCHOPS_TEAM void store(const Pack<Scale, blocks_in_part>& scales) const {
      TORCHOPS_EACH_LANE(b, blocks_in_part) {
        // The square that begins a block writes its scale.
        const int share = first_line + b;
        if (square.begins_block_ &&
            square.has(Hints::spans_u ? 0 : share, Hints::spans_v ? 0 : share))
          *global<Scale>(first_scale + b * square.scale_step()) = scales[b];
      }
    }
  };

  TORCHOPS_TEAM explicit Square(const Blocks& blocks) : blocks_(blocks) {
    const Division part = blocks.parts.divide(Team::block());
    const Division across = blocks.tiles_u.divide(part.quotient);
    const Division down = blocks.tiles_v.divide(across.quotient);
    matrix_ = blocks.matrices.divide(down.quotient);
    const u32 threads_v = Team::threads() / Hints::abreast;
    own_u_ = (Team::team() * Hints::abreast + Team::thread() % Hints::abreast) * N;
    own_v_ = Team::thread() / Hints::abreast * N;
    u_ = across.remainder * Team::teams() * Hints::abreast * N + own_u_;
    v_ = (down.remainder * blocks.parts.divisor + part.remainder) * threads_v * N + own_v_;
  }

  template <class F>
  TORCHOPS_TEAM void run(const F& f) {
    if (!has(0, 0)) held_ = repeat<N>(repeat<words>(0u));
    else read();
    find_largest();
    locate_results();
    f(*this);
  }

  // A single value in memory.
  template <class Wanted, int K>
  TORCHOPS_TEAM Pack<Wanted, 1> load() const {
    const u64 address = veiled(blocks_.uniform[K - Blocks::kUniform]);
    return bit_cast<Pack<Wanted, 1>>(load_aligned<true, sizeof(Wanted)>(address));
  }

  template <class Body>
  TORCHOPS_TEAM void parts(const Body& body) const {
    // Step by step, or the assembler works each address out from the start.
    u64 scale = veiled(scale_);
    TORCHOPS_EACH_LANE(p, N / lines_in_part) {
      const Part part{*this, p * lines_in_part, scale};
      body(part);
      scale = veiled(scale + scale_step());
    }
  }

 private:
  TORCHOPS_TEAM static int owner(int u, int v) {
    return !Hints::spans_u ? u : !Hints::spans_v ? v : 0;
  }

  TORCHOPS_TEAM bool has(int u, int v) const {
    return u_ + Hints::ragged * u < blocks_.size_u && v_ + Hints::ragged * v < blocks_.size_v;
  }

  TORCHOPS_TEAM u64 origin(const Plane& x) const {
    return x.address + matrix_.remainder * x.matrix[0] + matrix_.quotient * x.matrix[1];
  }

  TORCHOPS_TEAM u64 at(const Plane& x, int u, int v) const {
    return origin(x) + u_ * x.u + v_ * x.v + u * x.u + v * x.v;
  }

  TORCHOPS_TEAM void read() {
    const u64 first = at(blocks_.input, 0, 0);
    TORCHOPS_EACH_LANE(v, N) {
      const Line<T> line{first + v * blocks_.input.v, sizeof(T), int(blocks_.size_u - u_)};
      held_[v] = !Hints::ragged || has(0, v) ? bit_cast<Words>(line.load()) : repeat<words>(0u);
    }
  }

  TORCHOPS_TEAM void locate_results() {
    const Plane &data = blocks_.data, &scale = blocks_.scale;
    data_ =
        origin(data) + (Hints::transposes ? u_ * data.u + (v_ >> Hints::pairs) : v_ * data.v + u_);
    const u32 block_u = u_ >> blocks_.shift_u, block_v = v_ >> blocks_.shift_v;
    begins_block_ = block_u << blocks_.shift_u == u_ && block_v << blocks_.shift_v == v_;
    scale_ = origin(scale) +
             (Hints::swizzles ? swizzle::of_row(block_u, 1, scale.u) + swizzle::of_column(block_v)
                              : block_u * scale.u + block_v * scale.v);
  }

  // From one of the square's blocks to the next.
  TORCHOPS_TEAM i64 scale_step() const {
    return Hints::swizzles ? swizzle::kPitch : Hints::spans_v ? blocks_.scale.u : blocks_.scale.v;
  }

  // Of each element in two words. Magnitudes are ordered as their bits are, with NaN last.
  TORCHOPS_TEAM static u32 larger(u32 a, u32 b) {
    if constexpr (sizeof(T) == 4) return greater(a, b);
#if TORCHOPS_ARCH
    else return __vmaxu2(a, b);
#else
    else return greater(a & 0xffff, b & 0xffff) | greater(a >> 16, b >> 16) << 16;
#endif
  }

  TORCHOPS_TEAM Pack<u32, shares> own_largest() const {
    constexpr u32 magnitudes = sizeof(T) == 4 ? 0x7fffffff : 0x7fff7fff;
    Pack<u32, shares> found = repeat<shares>(0u);
    TORCHOPS_EACH_LANE(v, N) {
      TORCHOPS_EACH_LANE(w, words) {
        u32& word = found[owner(w * N / words, v)];
        word = larger(word, held_[v][w] & magnitudes);
      }
    }
    if constexpr (sizeof(T) == 2) {
      TORCHOPS_EACH_LANE(s, shares) {
        if (Hints::spans_u) found[s] = greater(found[s] & 0xffff, found[s] >> 16);
        else if (s % 2) found[s] = found[s - 1] >> 16, found[s - 1] &= 0xffff;
      }
    }
    return found;
  }

  TORCHOPS_TEAM void find_largest() {
    u32* slots = reinterpret_cast<u32*>(Team::template shared<kMostBlockSlots / 2>());
    const u32 thread = Team::team() * Team::threads() + Team::thread();
    const u32 threads = Team::teams() * Team::threads(), count = blocks_.slots;
    for (u32 s = thread; s < count * (1 + Hints::clustered); s += threads) slots[s] = 0;
    if constexpr (Hints::clustered) Team::meet_cluster();
    else Team::meet_block();

    const u32 place_u = own_u_ >> blocks_.shift_u, place_v = own_v_ >> blocks_.shift_v;
    const u32 first =
        Hints::spans_v ? place_v * blocks_.pitch + place_u : place_u * blocks_.pitch + place_v;
    const Pack<u32, shares> own = own_largest();
    TORCHOPS_EACH_LANE(s, shares) Team::raise(slots + first + s, own[s]);
    Team::meet_block();
    if constexpr (Hints::clustered) {
      for (u32 job = thread; job < count * blocks_.parts.divisor; job += threads) {
        const Division place = blocks_.parts.divide(job);
        Team::raise(slots + count + place.quotient, slots[place.quotient], place.remainder);
      }
      Team::meet_cluster();
      slots += count;
    }
    TORCHOPS_EACH_LANE(s, shares)
      largest_[s] = convert<f32>(bit_cast<T>(Unsigned<sizeof(T)>(slots[first + s])));
  }

  const Blocks& blocks_;
  Division matrix_;
  u32 own_u_, own_v_;  // within the tile
  u32 u_, v_;
  u64 data_, scale_;
  bool begins_block_;
  Pack<Words, N> held_;
  Pack<f32, shares> largest_;
};

}  // namespace torchops::detail::cuda
