// A stable radix sort of row ids, and sums over its segments. See `libraries/segments.py`.
// Integer atomics only count, so nothing depends on the order in which threads run.

constexpr int DIGITS = 256, CHUNK = 512;

template <int Height, class Key> DEVICE int clamped(Key key) {
  return (int)minimum<Key>(maximum<Key>(key, 0), Height - 1);
}

// How often each digit occurs in each warp's chunk, as `counts[digit][chunk]`.
template <int Count, int Height, int Shift, class Key>
DEVICE void count_digits(int block, const Key* keys, int* counts) {
  constexpr int Chunks = (Count + CHUNK - 1) / CHUNK;
  const int chunk = block * (THREADS / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (chunk >= Chunks) return;
  int* const seen = (int*)shared_bytes + threadIdx.x / WARP * DIGITS;
  for (int digit = lane; digit < DIGITS; digit += WARP) seen[digit] = 0;
  __syncwarp();
#pragma unroll
  for (int n = 0; n < CHUNK / WARP; ++n) {
    const int at = chunk * CHUNK + n * WARP + lane;
    if (at < Count) atomicAdd(seen + (clamped<Height>(keys[at]) >> Shift) % DIGITS, 1);
  }
  __syncwarp();
  for (int digit = lane; digit < DIGITS; digit += WARP) counts[digit * Chunks + chunk] = seen[digit];
}

// The sum of the values of the lanes before this one, added to `running`, which takes in all of them.
DEVICE int running_sum(int value, int& running) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const int other = __shfl_up_sync(WHOLE_WARP, sum, distance);
    if (threadIdx.x % WARP >= distance) sum += other;
  }
  const int before = running + sum - value;
  running += __shfl_sync(WHOLE_WARP, sum, WARP - 1);
  return before;
}

// For each digit, how often it occurs before each chunk, and in all.
template <int Count> DEVICE void sum_counts(int block, const int* counts, int* before, int* totals) {
  constexpr int Chunks = (Count + CHUNK - 1) / CHUNK;
  const int digit = block * (THREADS / WARP) + threadIdx.x / WARP;
  int running = 0;
#pragma unroll 8
  for (int first = 0; first < Chunks; first += WARP) {
    const int chunk = first + threadIdx.x % WARP;
    const int sum = running_sum(chunk < Chunks ? counts[digit * Chunks + chunk] : 0, running);
    if (chunk < Chunks) before[digit * Chunks + chunk] = sum;
  }
  totals[digit] = running;
}

// Move each key, and the place that it first had, to where its digit puts it.
template <int Count, int Height, int Shift, class Key, class Place>
DEVICE void place_by_digit(int block, const Key* keys, const Key* places, const int* before,
                           const int* totals, int* new_keys, Place* new_places) {
  constexpr int Chunks = (Count + CHUNK - 1) / CHUNK;
  const int chunk = block * (THREADS / WARP) + threadIdx.x / WARP, lane = threadIdx.x % WARP;
  if (chunk >= Chunks) return;
  int* const next = (int*)shared_bytes + threadIdx.x / WARP * DIGITS;
  int running = 0;
  for (int digit = lane; digit < DIGITS; digit += WARP)
    next[digit] = running_sum(totals[digit], running) + before[digit * Chunks + chunk];
#pragma unroll 4
  for (int n = 0; n < CHUNK / WARP; ++n) {
    const int at = chunk * CHUNK + n * WARP + lane;
    const int key = at < Count ? clamped<Height>(keys[at]) : 0;
    const int digit = at < Count ? (key >> Shift) % DIGITS : DIGITS;
    const uint32 alike = __match_any_sync(WHOLE_WARP, digit);
    const int rank = __popc(alike & ((1u << lane) - 1));
    __syncwarp();
    const int to = at < Count ? next[digit] + rank : 0;
    __syncwarp();
    if (at >= Count) continue;
    if (rank == 0) next[digit] += __popc(alike);
    new_keys[to] = key;
    new_places[to] = Shift ? places[at] : at;
  }
}

// For each row, and for one past the last, how many sorted keys are smaller.
template <int Count, int Height> DEVICE void find_starts(int block, const int* keys, int* starts) {
  const int64 row = (int64)block * THREADS + threadIdx.x;
  int low = 0, high = Count;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (keys[middle] < row) low = middle + 1; else high = middle;
  }
  if (row <= Height) starts[row] = low;
}

// A thread owns `Own` neighbouring elements of one row of the result.
template <int64 Height, int64 Width, int64 Sources, int Own, class Source, class Table, class T>
DEVICE void sum_segments(int block, const Source* source, const int64* picks, const int* starts,
                         const Table* table, T* result) {
  const int64 at = ((int64)block * THREADS + threadIdx.x) * Own;
  if (at >= Height * Width) return;
  Pack<T, Own> sum = table ? load_pack<Own>(table + at) : Pack<T, Own>{};
  const int stop = starts[at / Width + 1];
#pragma unroll 4
  for (int n = starts[at / Width]; n < stop; ++n) {
    const int64 row = minimum(maximum(picks[n], 0LL), Sources - 1);
    const auto update = load_pack<Own>(source + row * Width + at % Width);
#pragma unroll
    for (int e = 0; e < Own; ++e) sum.at[e] += update.at[e];
  }
  store_pack(result + at, sum);
}

// The same for a table of zeros.
template <int64 Height, int64 Width, int64 Sources, int Own, class Source, class T>
DEVICE void sum_segments(int block, const Source* source, const int64* picks, const int* starts,
                         T* result) {
  sum_segments<Height, Width, Sources, Own>(block, source, picks, starts, (const T*)nullptr, result);
}
