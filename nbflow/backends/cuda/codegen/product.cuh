// One tile of a matrix product, by one block. Generated code says where the factors come from, and
// what becomes of the results. `tiling.py` chooses the sizes.

// `Size` rows or columns of a factor at `Depth` values of k, on their way through shared memory.
// They keep the order that they have in global memory, where neighbours are either along k or not.
// A thread loads `Width` neighbours at a time, and multiplies `Own` of the rows or columns.
template <class T, int Size_, int Own_, int Depth, bool AlongK_, int Width_> struct Panel {
  static constexpr int Size = Size_, Own = Own_, Owners = Size / Own, Width = Width_;
  static constexpr bool AlongK = AlongK_;
  static constexpr int Run = AlongK ? Depth : Size;
  static constexpr int Pitch = Run + 4;  // so that neighbouring runs start in different banks
  static constexpr int Elements = Size * Depth / Run * Pitch;
  static constexpr int Loads = (Size * Depth / Width + THREADS - 1) / THREADS;

  using Loaded = Pack<T, Width>;
  Loaded staged[Loads];

  template <class Load, class Int> METHOD void fetch(Load load, Int first_k) {
#pragma unroll
    for (int n = 0; n < Loads; ++n) {
      const uint32 at = (n * THREADS + threadIdx.x) * Width;
      const int run = at / Run, along = at % Run;
      if (Size * Depth >= THREADS * Width || at < Size * Depth)
        staged[n] = load(AlongK ? run : along, first_k + (AlongK ? along : run));
    }
  }

  METHOD void stash(T* panel) const {
#pragma unroll
    for (int n = 0; n < Loads; ++n) {
      const uint32 at = (n * THREADS + threadIdx.x) * Width;
      if (Size * Depth >= THREADS * Width || at < Size * Depth)
        *(Pack<T, Width>*)(panel + at / Run * Pitch + at % Run) = staged[n];
    }
  }

  // Which row or column is an owner's nth.
  DEVICE int place(int owner, int n) {
    return AlongK ? n * Owners + owner : (n / 4 * Owners + owner) * 4 + n % 4;
  }

  // An owner's elements at four values of k, read four at a time.
  struct Fragment {
    Pack<T, 4> packs[Own];

    METHOD Fragment(const T* panel, int owner, int k) {
#pragma unroll
      for (int n = 0; n < Own; ++n) {
        const int at = AlongK ? place(owner, n) * Pitch + k
                              : (k + n % 4) * Pitch + place(owner, n / 4 * 4);
        packs[n] = *(const Pack<T, 4>*)(panel + at);
      }
    }

    METHOD T at(int n, int k) const {
      return AlongK ? packs[n].at[k] : packs[n / 4 * 4 + k].at[n % 4];
    }
  };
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
// takes its share of k, and `total` adds up the slices in order.
template <class T, class A, class B, int Depth> struct Tile {
  static constexpr int Team = A::Owners * B::Owners, Slices = THREADS / Team;
  static constexpr int Stage = A::Elements + B::Elements, Pitch = B::Size + 4;

  // A step takes `Depth` values of k. `first_k(step)` is the first, and is asked for in order.
  template <class Int, class LoadA, class LoadB, class FirstK>
  DEVICE void multiply(Int steps, LoadA load_a, LoadB load_b, FirstK first_k) {
    // Threads form squares of four, in which shared memory serves two at a time.
    const int slice = threadIdx.x / Team, square = threadIdx.x % Team / 4;
    const int down = square / (B::Owners / 2) * 2 + threadIdx.x / 2 % 2;
    const int across = square % (B::Owners / 2) * 2 + threadIdx.x % 2;
    T* const shared = (T*)shared_bytes;
    T sums[A::Own][B::Own] = {};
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
#pragma unroll
    for (int i = 0; i < A::Own; ++i)
#pragma unroll
      for (int j = 0; j < B::Own; ++j)
        shared[(slice * A::Size + A::place(down, i)) * Pitch + B::place(across, j)] = sums[i][j];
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

  DEVICE void accumulate(T (&sums)[A::Own][B::Own], const T* stage, int slice, int down, int across) {
    // A large tile gains nothing from unrolling, which takes a quarter of its time to compile.
#pragma unroll(Slices == 1 ? 1 : 2)
    for (int first = 0; first < Depth; first += 4 * Slices) {
      const typename A::Fragment a(stage, down, first + 4 * slice);
      const typename B::Fragment b(stage + A::Elements, across, first + 4 * slice);
#pragma unroll
      for (int k = 0; k < 4; ++k)
#pragma unroll
        for (int i = 0; i < A::Own; ++i)
#pragma unroll
          for (int j = 0; j < B::Own; ++j) sums[i][j] = fma(a.at(i, k), b.at(j, k), sums[i][j]);
    }
  }

  DEVICE T total(int row, int column) {
    const T* sums = (const T*)shared_bytes + row * Pitch + column;
    T sum = sums[0];
#pragma unroll
    for (int slice = 1; slice < Slices; ++slice) sum += sums[slice * A::Size * Pitch];
    return sum;
  }
};
