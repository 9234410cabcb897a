// What generated routines build on. It needs no header, so NVRTC alone can compile it.

#define DEVICE static __device__ __forceinline__
#define METHOD __device__ __forceinline__

using uint8 = unsigned char;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;

constexpr int THREADS = 256, WARP = 32;
constexpr uint32 WHOLE_WARP = 0xffffffff;

extern __shared__ __align__(16) uint8 shared_bytes[];
extern "C" __device__ void cudaGraphSetConditional(uint64 handle, uint32 value);

// The arguments of all the routines in one launch.
template <int Count> struct Arguments { void* at[Count]; };

// The same in an unrolled loop, with the address of its true count and the number of the iteration.
template <int Count> struct Iteration { void* at[Count]; const int64* count; int64 number; };

// Neighbouring elements that move together, 16 bytes in an instruction.
template <class T, int Count> struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) Pack {
  T at[Count];
};

// Two floats, each rounded to its upper half, in one word.
DEVICE uint32 halves(float low, float high) {
  uint32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

DEVICE float narrow(float x) { return __uint_as_float(halves(0, x)); }

// A way to store a float. Nothing is computed in it.
struct bfloat16 {
  unsigned short bits;
  METHOD operator float() const { return __uint_as_float((uint32)bits << 16); }
  METHOD void operator=(float x) { bits = halves(x, 0); }
};

template <int Count, class T> DEVICE Pack<T, Count> load_pack(const T* from) {
  return *(const Pack<T, Count>*)from;
}

template <int Count> DEVICE Pack<float, Count> load_pack(const bfloat16* from) {
  if constexpr (Count == 1) {
    return {*from};
  } else {
    const auto words = load_pack<Count / 2>((const uint32*)from);
    Pack<float, Count> wide;
#pragma unroll
    for (int n = 0; n < Count; ++n)
      wide.at[n] = __uint_as_float(n % 2 ? words.at[n / 2] & 0xffff0000 : words.at[n / 2] << 16);
    return wide;
  }
}

template <int Count, class T> DEVICE void store_pack(T* to, const Pack<T, Count>& values) {
  *(Pack<T, Count>*)to = values;
}

template <int Count> DEVICE void store_pack(bfloat16* to, const Pack<float, Count>& values) {
  Pack<uint32, Count / 2> words;
#pragma unroll
  for (int n = 0; n < Count / 2; ++n) words.at[n] = halves(values.at[2 * n], values.at[2 * n + 1]);
  store_pack((uint32*)to, words);
}

// A launch may begin while those before it still run, which hides the time that it takes to start.
DEVICE void await_earlier_launches() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next launch begins once every block has called this, or has ended.
DEVICE void admit_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits, and says whether the launch has work to do. No launch writes a count, so it is read first.
template <int Count> DEVICE bool awaited(const Arguments<Count>&) {
  await_earlier_launches();
  return true;
}
template <int Count> DEVICE bool awaited(const Iteration<Count>& iteration) {
  const int64 count = *iteration.count;
  await_earlier_launches();
  return iteration.number < count;
}

DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE float not_a_number() { return __int_as_float(0x7fc00000); }
DEVICE int64 whole_part(float x) { return __float2ll_rz(x); }
DEVICE int64 whole_part(double x) { return __double2ll_rz(x); }

// NaN wins.
template <class T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }

template <class To, class From> DEVICE To same_bits(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}

// Record a failed check, unless one has been recorded already.
DEVICE void report(int64* status, int64 token, double element) {
  if (*(volatile int64*)status == 0 && atomicCAS((uint64*)status, 0ULL, (uint64)token) == 0)
    status[1] = same_bits<int64>(element);
}

// Join the values of `Count` threads that are `Apart` from each other, element by element. The
// first of them gets the totals, and with `All` so do the others.
template <int Count, int Apart, bool All, class T, int Size, class Join>
DEVICE void reduce_lanes(Pack<T, Size>& values, Join join) {
  constexpr int Team = Count * Apart, Stride = Apart > WARP ? Apart : WARP;
#pragma unroll
  for (int distance = Apart; distance < Team && distance < WARP; distance *= 2)
#pragma unroll
    for (T& value : values.at) value = join(value, (T)__shfl_xor_sync(WHOLE_WARP, +value, distance));
  if constexpr (Team > WARP) {
    auto* totals = (Pack<T, Size>*)shared_bytes;
    __syncthreads();  // the reduction before this one may still be reading
    totals[threadIdx.x] = values;
    __syncthreads();
    if (!All && threadIdx.x % Team >= Apart) return;
    totals += threadIdx.x / Team * Team + threadIdx.x % Stride;
    values = totals[0];
#pragma unroll
    for (int other = Stride; other < Team; other += Stride) {
      const Pack<T, Size> more = totals[other];
#pragma unroll
      for (int n = 0; n < Size; ++n) values.at[n] = join(values.at[n], more.at[n]);
    }
  }
}

// Each thread copies 16 bytes. The first few also copy one of the bytes that are left over.
DEVICE void copy_bytes(int block, uint8* target, const uint8* source, int64 size) {
  const int64 at = (int64)block * THREADS + threadIdx.x;
  if (at < size / 16) ((Pack<int, 4>*)target)[at] = ((const Pack<int, 4>*)source)[at];
  if (at < size % 16) target[size - 1 - at] = source[size - 1 - at];
}

// `table[rows[i]] += updates[i]`, or `=`, for each i in order, and without atomics: a warp owns 32
// columns of every `Owners`th row, looks through all of `rows`, and applies what falls to it.
template <int64 Height, int64 Width, int64 Count, int Owners, bool Add, class T>
DEVICE void scatter(int block, T* table, const int64* rows, const T* updates) {
  const int64 warp = (int64)block * (THREADS / WARP) + threadIdx.x / WARP;
  const int lane = threadIdx.x % WARP;
  const int64 column = warp / Owners * WARP + lane;
  int64 held = -1;  // the row whose element is in `value`
  T value = 0;
  const auto row_at = [&](int64 i) {
    return i < Count ? minimum(maximum(rows[i], 0LL), Height - 1) : -1;
  };
  int64 next = row_at(lane);
#pragma unroll 1
  for (int64 first = 0; first < Count; first += WARP) {
    const int64 seen = next;
    next = row_at(first + WARP + lane);
    uint32 owned = __ballot_sync(WHOLE_WARP, seen >= 0 && seen % Owners == warp % Owners);
    for (; owned; owned &= owned - 1) {
      const int finder = __ffs(owned) - 1;
      const int64 row = __shfl_sync(WHOLE_WARP, seen, finder);
      if (column >= Width) continue;
      const T update = updates[(first + finder) * Width + column];
      if (Add && row != held) value = table[row * Width + column];
      table[row * Width + column] = value = Add ? value + update : update;
      held = row;
    }
  }
}
