// One tile of a matrix product, by one block. Generated code says where the factors come from, and
// what becomes of the results. `tiling.py` chooses the sizes.

// `Size` rows or columns of a factor at `Depth` values of k, on their way through shared memory.
// A thread loads `Width` neighbours at a time, and multiplies `Own` of the rows or columns. Those
// lie side by side in shared memory, even if neighbours in global memory are `AlongK`.
template <class T, int Size_, int Own_, int Depth, bool AlongK_, int Width_> struct Panel {
  static constexpr int Size = Size_, Own = Own_, Owners = Size / Own, Width = Width_;
  static constexpr bool AlongK = AlongK_;
  // So many neighbours are loaded by neighbouring threads.
  static constexpr int Longest = Width == 1 ? 16 : 32;
  static constexpr int Run = !AlongK ? Size : Depth < Longest ? Depth : Longest;
  // Of one value of k and of four. With the gaps, a run along k is spread over the banks.
  static constexpr int Pitch = Size + 4, FourPitch = 4 * Pitch + (Run < 32 ? 8 : 4);
  static constexpr int Elements = Depth / 4 * FourPitch;
  static constexpr int Loads = (Size * Depth / Width + THREADS - 1) / THREADS;

  using Loaded = Pack<T, Width>;
  Loaded staged[Loads];

  // Whether this thread has an nth load, and at which row or column and which k that starts.
  DEVICE bool locate(int n, uint32& place, uint32& k) {
    const uint32 at = (n * THREADS + threadIdx.x) * Width, run = at / Run, along = at % Run;
    place = AlongK ? run % Size : along;
    k = AlongK ? run / Size * Run + along : run;
    return Size * Depth >= THREADS * Width || at < Size * Depth;
  }

  template <class Load, class Int> METHOD void fetch(Load load, Int first_k) {
#pragma unroll
    for (int n = 0; n < Loads; ++n)
      if (uint32 place, k; locate(n, place, k)) staged[n] = load(place, first_k + (int)k);
  }

  METHOD void stash(T* panel) const {
#pragma unroll
    for (int n = 0; n < Loads; ++n)
      if (uint32 place, k; locate(n, place, k)) {
        T* const to = panel + k / 4 * FourPitch + k % 4 * Pitch + place;
        if constexpr (AlongK) {
#pragma unroll
          for (int more = 0; more < Width; ++more) to[more * Pitch] = staged[n].at[more];
        } else {
          *(Loaded*)to = staged[n];
        }
      }
  }

  // Which row or column is an owner's nth.
  DEVICE int place(int owner, int n) { return (n / 4 * Owners + owner) * 4 + n % 4; }
};

// A factor that lies in memory as a plain matrix, from a tile's corner on. Its runs of neighbours
// are `pitch` apart, and it has `size` more rows or columns. Past its edges it is 0.
template <class Panel, class Stored> struct Matrix {
  const Stored* corner;
  int pitch, size, depth;

  METHOD auto operator()(int place, int k) const {
    __builtin_assume(__isGlobal(corner));
    const Stored* from = corner + (Panel::AlongK ? place * pitch + k : k * pitch + place);
    return place < size && k < depth ? load_pack<Panel::Width>(from) : typename Panel::Loaded{};
  }
};

// A small tile needs fewer threads than a block has. They then form several slices, each of which
// takes its share of k, and `totals` adds up the slices in order.
template <class T, class A, class B, int Depth> struct Tile {
  static constexpr int Team = A::Owners * B::Owners, Slices = THREADS / Team;
  static constexpr int Stage = A::Elements + B::Elements, Pitch = B::Size + 4;
  using Sums = Pack<T, 4>[A::Own];
  static_assert(B::Own == 4);

  // A step takes `Depth` values of k. `first_k(step)` is the first, and is asked for in order.
  template <class Int, class LoadA, class LoadB, class FirstK>
  DEVICE void multiply(Int steps, LoadA load_a, LoadB load_b, FirstK first_k) {
    // Threads form squares of four, in which shared memory serves two at a time.
    const int slice = threadIdx.x / Team, square = threadIdx.x % Team / 4;
    const int down = square / (B::Owners / 2) * 2 + threadIdx.x / 2 % 2;
    const int across = square % (B::Owners / 2) * 2 + threadIdx.x % 2;
    T* const shared = (T*)shared_bytes;
    Sums sums = {};
    A a;
    B b;
    // While one step is multiplied, the next is loaded into the other half of shared memory.
#pragma unroll 1
    for (Int step = 0; step <= steps; ++step) {
      if (step < steps) {
        const Int k = first_k(step);
        a.fetch(load_a, k);
        b.fetch(load_b, k);
      }
      if (step > 0) accumulate(sums, shared + (~step & 1) * Stage, slice, down, across);
      if (step < steps) {
        a.stash(shared + (step & 1) * Stage);
        b.stash(shared + (step & 1) * Stage + A::Elements);
      }
      __syncthreads();
    }
    admit_next_launch();
#pragma unroll
    for (int i = 0; i < A::Own; ++i)
      store_pack(shared + (slice * A::Size + A::place(down, i)) * Pitch + 4 * across, sums[i]);
    __syncthreads();
  }

  template <class Int, class LoadA, class LoadB>
  DEVICE void multiply(Int steps, LoadA load_a, LoadB load_b) {
    multiply(steps, load_a, load_b, [](Int step) { return step * Depth; });
  }

  // The same for two `Matrix`es. It has no sizes in it, so a module optimises it once for all its
  // products with this tile, and each further one compiles in less than half the time.
  // k is made of stretches, of which only the first `needed` values are not padding.
  template <class StoredA, class StoredB>
  static __device__ __noinline__ void multiply_matrices(
      int depth, int stretch, int needed, const StoredA* a, int a_pitch, int rows, const StoredB* b,
      int b_pitch, int columns) {
    int start = 0, done = 0;
    const auto first_k = [&](int) {
      if (done >= needed) start += stretch, done = 0;
      return start + (done += Depth) - Depth;
    };
    multiply(depth / stretch * ((needed + Depth - 1) / Depth),
             Matrix<A, StoredA>{a, a_pitch, rows, depth},
             Matrix<B, StoredB>{b, b_pitch, columns, depth}, first_k);
  }

  DEVICE void accumulate(Sums& sums, const T* stage, int slice, int down, int across) {
    // Unrolled, it loads ahead. A small tile would not earn back the time of compiling that.
#pragma unroll(A::Own / 2)
    for (int four = 0; four < Depth / 4; four += Slices)
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const T* const a = stage + (four + slice) * A::FourPitch + k * A::Pitch;
        const T* const b = stage + A::Elements + (four + slice) * B::FourPitch + k * B::Pitch;
        const auto columns = *(const Pack<T, 4>*)(b + B::place(across, 0));
#pragma unroll
        for (int first = 0; first < A::Own; first += 4) {
          const auto rows = *(const Pack<T, 4>*)(a + A::place(down, first));
#pragma unroll
          for (int n = 0; n < 16; ++n) {
            T& sum = sums[first + n / 4].at[n % 4];
            sum = fma(rows.at[n / 4], columns.at[n % 4], sum);
          }
        }
      }
  }

  template <int Count> DEVICE Pack<T, Count> totals(int row, int column) {
    const T* sums = (const T*)shared_bytes + row * Pitch + column;
    auto sum = load_pack<Count>(sums);
#pragma unroll
    for (int slice = 1; slice < Slices; ++slice) {
      const auto more = load_pack<Count>(sums + slice * A::Size * Pitch);
#pragma unroll
      for (int n = 0; n < Count; ++n) sum.at[n] += more.at[n];
    }
    return sum;
  }
};
