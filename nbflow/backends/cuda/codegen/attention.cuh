// Attention and its gradient on float32 operands, without storing the scores (FlashAttention).
//
// A warp keeps 16 rows of its own in registers: queries, or for the gradients of keys and values,
// keys. The rows of the other side pass through shared memory in tiles. Products run on tensor
// cores, whose operands have 11 bits. With `Exact`, each operand is split into two such parts, and
// three products of parts give 22 bits. It needs compute capability 8.0.

// Tiles of 32 rows would run 1% faster, and take half as long again to compile.
constexpr int TILE_ROWS = 16, STRIP_ROWS = 16, BLOCK_ROWS = STRIP_ROWS * THREADS / WARP;

// How an operand of shape (batch, Heads, Rows, Columns) lies in memory. `head` counts over both.
template <int Heads, int Rows, int Columns, int64 BatchStride, int64 HeadStride, int64 RowStride>
struct Layout {
  static constexpr int heads = Heads, rows = Rows, columns = Columns;

  // An index past the end reads the last element, so a dim of 1 is broadcast.
  template <class T> static METHOD T* at(T* first, int head, int row, int column = 0) {
    return first + head / Heads * BatchStride + head % Heads * HeadStride +
           minimum(row, Rows - 1) * RowStride + minimum(column, Columns - 1);
  }
};

// 16 rows, spread over a warp as tensor cores need them. A thread has parts of two rows.
template <int Columns> struct Strip {
  float at[Columns / 8][2][2];

  static METHOD int row(int half) {
    return threadIdx.x / WARP * STRIP_ROWS + threadIdx.x % WARP / 4 + 8 * half;
  }

  // `visit(element, half, column, n)` for the elements of this thread. `n` is for `operator[]`.
  template <class Visit> METHOD void each(Visit visit) {
#pragma unroll
    for (int n = 0; n < Columns / 2; ++n)
      visit(at[n / 4][n / 2 % 2][n % 2], n / 2 % 2, n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2, n);
  }

  METHOD float operator[](int n) const { return at[n / 4][n / 2 % 2][n % 2]; }
  METHOD void operator+=(const Strip& more) {
    each([&](float& x, int, int, int n) { x += more[n]; });
  }
};

template <class Of> DEVICE Strip<Of::columns> load_strip(const float* from, int head, int first) {
  Strip<Of::columns> strip;
  strip.each([&](float& x, int half, int column, int) {
    x = Of::at(from, head, first + strip.row(half))[column];
  });
  return strip;
}

// Results are stored as (batch, rows, heads, columns).
template <class Of, int Columns>
DEVICE void store_strip(float* to, int head, int first, Strip<Columns> strip) {
  strip.each([&](float& x, int half, int column, int n) {
    const int64 row = first + strip.row(half),
                at = (head / Of::heads * (int64)Of::rows + row) * Of::heads + head % Of::heads;
    if (n % 2 == 0 && row < Of::rows)
      store_pack(to + at * Columns + column, Pack<float, 2>{x, strip[n + 1]});
  });
}

// Rows in shared memory. Their pitch and order let a warp read along or across without conflicts.
template <int Columns> struct alignas(16) RowTile {
  float elements[TILE_ROWS][Columns | 8];

  METHOD float* at(int row, int column) { return &elements[row ^ row / 4 % 2][column]; }

  // Start copying the rows from `first` on. Those past the end are zeros.
  template <class Of> METHOD void fetch(const float* from, int head, int first) {
#pragma unroll
    for (int done = 0; done < TILE_ROWS * Columns; done += 4 * THREADS) {
      const int n = done + 4 * threadIdx.x, row = n / Columns, column = n % Columns;
      if (n < TILE_ROWS * Columns)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                         (uint32)__cvta_generic_to_shared(at(row, column))),
                     "l"(Of::at(from, head, first + row) + column),
                     "r"(first + row < Of::rows ? 16 : 0)
                     : "memory");
    }
  }
};

// `visit(start, tile of a, tile of b)` for the rows from `first` to `last`, while the next are
// copied.
template <class A, class B, class Visit>
DEVICE void for_tiles(const float* a, const float* b, int head, int first, int last, Visit visit) {
  struct Tiles {
    RowTile<A::columns> a;
    RowTile<B::columns> b;
  };
  const auto tiles = [](int start) -> Tiles& {
    return ((Tiles*)shared_bytes)[start / TILE_ROWS % 2];
  };
  const auto fetch = [&](int start) {
    if (start >= last) return;
    tiles(start).a.template fetch<A>(a, head, start);
    tiles(start).b.template fetch<B>(b, head, start);
  };
  fetch(first);
#pragma unroll 1
  for (int start = first; start < last; start += TILE_ROWS) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    fetch(start + TILE_ROWS);
    visit(start, tiles(start).a, tiles(start).b);
  }
}

// A number as its upper 11 bits, rounded, and the rest (Veltkamp's split).
struct Parts {
  float upper, rest;
  METHOD Parts(float x) : upper(fmaf(x, -8192.f, x * 8193.f)), rest(x - upper) {}
};

// (16, 8) times (8, 8), added to `sum`.
template <class T>
DEVICE void mma(T (&sum)[2][2], const Parts (&a)[4], T Parts::* of_a, const Parts (&b)[2],
                T Parts::* of_b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum[0][0]), "+f"(sum[0][1]), "+f"(sum[1][0]), "+f"(sum[1][1])
      : "r"(__float_as_uint(a[0].*of_a)), "r"(__float_as_uint(a[1].*of_a)),
        "r"(__float_as_uint(a[2].*of_a)), "r"(__float_as_uint(a[3].*of_a)),
        "r"(__float_as_uint(b[0].*of_b)), "r"(__float_as_uint(b[1].*of_b)));
}

// A strip times a tile, or times its transpose. Tensor cores cut their sums off instead of rounding
// them. So every product starts from zero, and a long one keeps its small parts apart.
template <bool Exact, bool Transposed, int Depth, int Columns>
DEVICE auto times(const Strip<Depth>& strip, RowTile<Columns>& tile) {
  constexpr int Width = Transposed ? TILE_ROWS : Columns;
  const int across = threadIdx.x % WARP / 4, along = threadIdx.x % 4 * 2;
  Strip<Width> product{}, apart{};
  auto& small = Transposed ? apart : product;
#pragma unroll
  for (int k = 0; k < Depth / 8; ++k) {
    const Parts a[] = {strip.at[k][0][0], strip.at[k][1][0], strip.at[k][0][1], strip.at[k][1][1]};
#pragma unroll
    for (int n = 0; n < Width / 8; ++n) {
      const auto pair =
          Transposed ? load_pack<2>(tile.at(across, along) + 8 * n * (Columns | 8) + 8 * k)
                     : Pack<float, 2>{tile.at(along, across)[8 * k * (Columns | 8) + 8 * n],
                                      tile.at(along + 1, across)[8 * k * (Columns | 8) + 8 * n]};
      const Parts b[] = {pair.at[0], pair.at[1]};
      if constexpr (Exact) {
        mma(small.at[n], a, &Parts::rest, b, &Parts::upper);
        mma(small.at[n], a, &Parts::upper, b, &Parts::rest);
      }
      mma(product.at[n], a, &Parts::upper, b, &Parts::upper);
    }
  }
  if constexpr (Exact && Transposed) product += apart;
  return product;
}

// What the kernels of one attention share. `Count` is of all heads in the batch. If the queries or
// the keys are padded, their place says where `sizes` has their true number. If not, it is -1.
template <int Count, int Queries, int Keys, int Depth, bool Causal, bool Exact, int QueriesPlace,
          int KeysPlace, class Mask>
struct Attending {
  static constexpr bool exact = Exact;
  const bool* mask;
  bool own_keys;
  int head, first; // of this block's own rows
  int queries, keys; // that are not padding

  // If it is causal, the blocks with the most to do start first.
  METHOD Attending(int block, const bool* mask, const int64* sizes, bool own_keys)
      : mask(mask), own_keys(own_keys), head(block % Count),
        queries(QueriesPlace < 0 ? Queries : sizes[QueriesPlace]),
        keys(KeysPlace < 0 ? Keys : sizes[KeysPlace]) {
    first = (own_keys ? block / Count : (Queries - 1) / BLOCK_ROWS - block / Count) * BLOCK_ROWS;
  }

  // `for_tiles`, without those that are padding, or hidden from this block or this warp.
  template <class A, class B, class Visit>
  METHOD void for_visible(const float* a, const float* b, Visit visit) const {
    const int warp = first + threadIdx.x / WARP * STRIP_ROWS;
    const int own_rows = own_keys ? keys : queries, other_rows = own_keys ? queries : keys;
    const int from = Causal && own_keys ? first : 0;
    const int to = Causal && !own_keys ? minimum(other_rows, first + BLOCK_ROWS) : other_rows;
    for_tiles<A, B>(a, b, head, from, first < own_rows ? to : 0, [&](int start, auto& x, auto& y) {
      const bool meet = own_keys ? warp < start + TILE_ROWS : start < warp + STRIP_ROWS;
      if (warp < own_rows && (meet || !Causal)) visit(start, x, y);
    });
  }

  static METHOD float scale() { return 1 / sqrt((double)Depth); }

  // Those that are not allowed are minus infinity.
  template <class Tile>
  METHOD Strip<TILE_ROWS> scores(const Strip<Depth>& own, int start, Tile& tile) const {
    auto scores = times<Exact, true>(own, tile);
    scores.each([&](float& score, int half, int column, int) {
      const int row = first + scores.row(half), other = start + column;
      const int query = own_keys ? other : row, key = own_keys ? row : other;
      const bool exists =
          (own_keys ? Queries : Keys) % TILE_ROWS == 0 || other < (own_keys ? Queries : Keys);
      const bool allowed = exists & (!Causal | (key <= query)) & *Mask::at(mask, head, query, key);
      score = allowed ? score * scale() : -infinity();
    });
    return scores;
  }
};

// exp(score - top), which is 0 for a hidden score even if all of its row is hidden.
DEVICE float weight_of(float score, float top) {
  return score == -infinity() ? 0 : __expf(score - top);
}

// The four threads that share a row all get its total.
template <class Join> DEVICE float over_row(float x, Join join) {
  Pack<float, 1> all{x};
  reduce_lanes<4, 1, true>(all, join);
  return all.at[0];
}

// The softmax is taken on the way: when a row's largest score rises, its sums are scaled down.
template <class Shared, class Q, class K, class V>
DEVICE void attend(int block, const float* q, const float* k, const float* v, const bool* mask,
                   const int64* sizes, float* y, float* lse) {
  const Shared it(block, mask, sizes, false);
  const auto queries = load_strip<Q>(q, it.head, it.first);
  Strip<V::columns> result{};
  float top[] = {-infinity(), -infinity()}, total[] = {0, 0};
  it.template for_visible<K, V>(k, v, [&](int start, auto& keys, auto& values) {
    auto weights = it.scores(queries, start, keys);
    float before[] = {top[0], top[1]};
    weights.each([&](float& score, int half, int, int) { top[half] = fmaxf(top[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = over_row(top[half], [](float a, float b) { return fmaxf(a, b); });
      total[half] *= before[half] = weight_of(before[half], top[half]);
    }
    weights.each([&](float& x, int half, int, int) { total[half] += x = weight_of(x, top[half]); });
    const auto more = times<Shared::exact, false>(weights, values);
    result.each([&](float& x, int half, int, int n) { x = fmaf(x, before[half], more[n]); });
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    total[half] = over_row(total[half], [](float a, float b) { return a + b; });
    const int row = it.first + result.row(half);
    if (row < Q::rows && threadIdx.x % 4 == 0)
      lse[(int64)it.head * Q::rows + row] = top[half] + logf(total[half]);
    total[half] = total[half] == 0 ? 0 : 1 / total[half];
  }
  result.each([&](float& x, int half, int, int) { x *= total[half]; });
  store_strip<Q>(y, it.head, it.first, result);
}

// With own rows (q, g) and the others (k, v), the gradient of q. The other way round, those of k
// and v. `g` is the result's gradient, and `mean` is each query's sum of g times the result.
template <class Shared, class A, class B, class C, class D, class... Values>
DEVICE void attend_back(int block, const float* a, const float* b, const float* c, const float* d,
                        const float* lse, const float* mean, const bool* mask, const int64* sizes,
                        float* of_a, Values*... of_values) {
  constexpr bool OwnKeys = sizeof...(Values);
  constexpr int Queries = OwnKeys ? C::rows : A::rows;
  const Shared it(block, mask, sizes, OwnKeys);
  const auto scoring = load_strip<A>(a, it.head, it.first);
  const auto pulling = load_strip<B>(b, it.head, it.first);
  Strip<A::columns> first{};
  Strip<B::columns> second{};
  it.template for_visible<C, D>(c, d, [&](int start, auto& scored, auto& pulled) {
    const auto query = [&](int half, int column) {
      return (int64)it.head * Queries +
             minimum(OwnKeys ? start + column : it.first + first.row(half), Queries - 1);
    };
    auto weights = it.scores(scoring, start, scored);
    weights.each([&](float& x, int half, int column, int) {
      // A huge score may round to well above its row's log-sum-exp.
      x = minimum(weight_of(x, lse[query(half, column)]), 1.f);
    });
    if constexpr (OwnKeys) second += times<Shared::exact, false>(weights, pulled);
    auto slopes = times<Shared::exact, true>(pulling, pulled);
    slopes.each([&](float& x, int half, int column, int n) {
      x = weights[n] * (x - mean[query(half, column)]) * it.scale();
    });
    first += times<Shared::exact, false>(slopes, scored);
  });
  store_strip<A>(of_a, it.head, it.first, first);
  (store_strip<B>(of_values, it.head, it.first, second), ...);
}
