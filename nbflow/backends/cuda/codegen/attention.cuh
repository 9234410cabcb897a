// Attention and its gradient on float32 operands, without storing the scores (FlashAttention).
//
// A warp keeps 16 rows of its own in registers: queries, or for the gradients of keys and values,
// keys. The rows of the other side pass through shared memory in tiles. Products run on tensor
// cores, whose operands have 11 bits. With `Exact`, each operand is split into two such parts, and
// three products of parts give 22 bits. It needs compute capability 8.0.

// Tiles of 32 rows would run up to 3% faster, and take half as long again to compile.
constexpr int TILE_ROWS = 16, STRIP_ROWS = 16, BLOCK_ROWS = STRIP_ROWS * THREADS / WARP;

// How an operand of shape (batch, heads, rows, columns) lies in memory. `head` counts over both.
struct Layout {
  int heads, rows, columns;
  int64 batch_stride, head_stride, row_stride;

  // An index past the end reads the last element, so a dim of 1 is broadcast.
  template <class T> METHOD T* at(T* first, int head, int row, int column = 0) const {
    return first + head / heads * batch_stride + head % heads * head_stride +
           minimum(row, rows - 1) * row_stride + minimum(column, columns - 1);
  }
};

// Those of a kernel's operands, in its order. `count` is of all heads in the batch.
struct Layouts {
  int count;
  Layout mask, a, b, c, d;
};

template <int Columns> struct Operand {
  const float* first;
  Layout layout;

  METHOD const float* row(int head, int row) const { return layout.at(first, head, row); }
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

template <int Columns>
DEVICE Strip<Columns> load_strip(Operand<Columns> from, int head, int first) {
  Strip<Columns> strip;
  const float* rows[] = {from.row(head, first + strip.row(0)),
                         from.row(head, first + strip.row(1))};
  strip.each([&](float& x, int half, int column, int) { x = rows[half][column]; });
  return strip;
}

// Results are stored as (batch, rows, heads, columns).
template <int Columns>
DEVICE void store_strip(float* to, Layout like, int head, int first, Strip<Columns> strip) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64 row = first + strip.row(half),
                at = (head / like.heads * (int64)like.rows + row) * like.heads + head % like.heads;
    if (row >= like.rows) return;
#pragma unroll
    for (int n = 0; n < Columns / 8; ++n)
      store_pack(to + at * Columns + 8 * n + threadIdx.x % 4 * 2,
                 Pack<float, 2>{strip.at[n][half][0], strip.at[n][half][1]});
  }
}

// A number's upper 11 bits, rounded (Veltkamp's split).
DEVICE float upper_part(float x) { return fmaf(x, -8192.f, x * 8193.f); }

// Those of a strip, and what is left of its numbers.
template <int Columns> struct Parts {
  Strip<Columns> upper, rest;

  METHOD Parts(const Strip<Columns>& whole) {
    upper.each([&](float& x, int, int, int n) { x = upper_part(whole[n]); });
    rest.each([&](float& x, int, int, int n) { x = whole[n] - upper[n]; });
  }
};

// Rows in shared memory. Their pitch and order let a warp read along or across without conflicts.
template <int Columns> struct alignas(16) RowTile {
  static constexpr int Pitch = Columns | 8, ToRest = TILE_ROWS * Pitch;
  float elements[2 * ToRest];

  METHOD float* at(int row, int column) { return elements + (row ^ row / 4 % 2) * Pitch + column; }

  // Start copying the rows from `first` on. Those past the end are zeros.
  METHOD void fetch(Operand<Columns> from, int head, int first) {
#pragma unroll
    for (int done = 0; done < TILE_ROWS * Columns; done += 4 * THREADS) {
      const int n = done + 4 * threadIdx.x, row = n / Columns, column = n % Columns;
      if (n < TILE_ROWS * Columns)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                         (uint32)__cvta_generic_to_shared(at(row, column))),
                     "l"(from.row(head, first + row) + column),
                     "r"(first + row < from.layout.rows ? 16 : 0)
                     : "memory");
    }
  }

  // Split what this thread has copied, once for all warps. The upper parts stay in its place.
  template <bool Exact> METHOD void split() {
#pragma unroll
    for (int done = 0; done < TILE_ROWS * Columns; done += 4 * THREADS) {
      const int n = done + 4 * threadIdx.x;
      if (n >= TILE_ROWS * Columns) return;
      float* const place = at(n / Columns, n % Columns);
      Pack<float, 4> upper, rest = load_pack<4>(place);
#pragma unroll
      for (int i = 0; i < 4; ++i) upper.at[i] = upper_part(rest.at[i]), rest.at[i] -= upper.at[i];
      store_pack(place, upper);
      if constexpr (Exact) store_pack(place + ToRest, rest);
    }
  }
};

// `visit(start, tile of a, tile of b)` for the rows from `first` to `last`, while the next are
// copied.
template <bool Exact, int A, int B, class Visit>
DEVICE void for_tiles(Operand<A> a, Operand<B> b, int head, int first, int last, Visit visit) {
  struct Tiles {
    RowTile<A> a;
    RowTile<B> b;
  };
  const auto tiles = [](int start) -> Tiles& {
    return ((Tiles*)shared_bytes)[start / TILE_ROWS % 2];
  };
  const auto fetch = [&](int start) {
    if (start >= last) return;
    tiles(start).a.fetch(a, head, start);
    tiles(start).b.fetch(b, head, start);
  };
  fetch(first);
#pragma unroll 1
  for (int start = first; start < last; start += TILE_ROWS) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    tiles(start).a.template split<Exact>();
    tiles(start).b.template split<Exact>();
    __syncthreads();
    fetch(start + TILE_ROWS);
    visit(start, tiles(start).a, tiles(start).b);
  }
}

// (16, 8) times (8, 8), added to `sum`.
DEVICE void mma(float (&sum)[2][2], const float (&a)[2][2], Pack<float, 2> b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum[0][0]), "+f"(sum[0][1]), "+f"(sum[1][0]), "+f"(sum[1][1])
      : "r"(__float_as_uint(a[0][0])), "r"(__float_as_uint(a[1][0])), "r"(__float_as_uint(a[0][1])),
        "r"(__float_as_uint(a[1][1])), "r"(__float_as_uint(b.at[0])), "r"(__float_as_uint(b.at[1])));
}

// A strip times a tile, or times its transpose. Tensor cores cut their sums off instead of rounding
// them. So every product starts from zero, and a long one keeps its small parts apart.
template <bool Exact, bool Transposed, int Depth, int Columns>
DEVICE auto times(const Parts<Depth>& strip, RowTile<Columns>& tile) {
  constexpr int Width = Transposed ? TILE_ROWS : Columns, Pitch = RowTile<Columns>::Pitch;
  const int across = threadIdx.x % WARP / 4, along = threadIdx.x % 4 * 2;
  const float* const first = Transposed ? tile.at(across, along) : tile.at(along, across);
  const float* const second = tile.at(along + 1, across);
  const auto pair = [=](int at) {
    return Transposed ? load_pack<2>(first + at) : Pack<float, 2>{first[at], second[at]};
  };
  Strip<Width> product{}, apart{};
  auto& small = Transposed ? apart : product;
#pragma unroll
  for (int k = 0; k < Depth / 8; ++k)
#pragma unroll
    for (int n = 0; n < Width / 8; ++n) {
      const int at = 8 * (Transposed ? n * Pitch + k : k * Pitch + n);
      const auto upper = pair(at);
      if constexpr (Exact) {
        mma(small.at[n], strip.rest.at[k], upper);
        mma(small.at[n], strip.upper.at[k], pair(at + RowTile<Columns>::ToRest));
      }
      mma(product.at[n], strip.upper.at[k], upper);
    }
  if constexpr (Exact && Transposed) product += apart;
  return product;
}

// What the kernels of one attention share. `Depth` is that of the queries and the keys. Unless
// they fill whole tiles, they are `Ragged`, and `sizes` has their true numbers.
template <int Depth, int ValueDepth, bool Causal, bool Exact, bool Ragged> struct Attending {
  static constexpr int depth = Depth, value_depth = ValueDepth;
  static constexpr bool exact = Exact;
  const bool* mask;
  Layout mask_layout;
  bool own_keys;
  int head, first;          // of this block's own rows
  int own_rows, other_rows; // that are not padding

  // If it is causal, the blocks with the most to do start first.
  METHOD Attending(int block, Layouts of, int others, const bool* mask, const int64* sizes,
                   bool own_keys)
      : mask(mask), mask_layout(of.mask), own_keys(own_keys), head(block % of.count) {
    const int number = block / of.count;
    first = (own_keys ? number : (of.a.rows - 1) / BLOCK_ROWS - number) * BLOCK_ROWS;
    own_rows = Ragged ? sizes[own_keys] : of.a.rows;
    other_rows = Ragged ? sizes[!own_keys] : others;
  }

  // `for_tiles`, without those that are padding, or hidden from this block or this warp.
  template <class A, class B, class Visit> METHOD void for_visible(A a, B b, Visit visit) const {
    const int warp = first + threadIdx.x / WARP * STRIP_ROWS;
    const int from = Causal && own_keys ? first : 0;
    const int to = Causal && !own_keys ? minimum(other_rows, first + BLOCK_ROWS) : other_rows;
    const int last = first < own_rows ? to : 0;
    for_tiles<Exact>(a, b, head, from, last, [&](int start, auto& x, auto& y) {
      const bool meet = own_keys ? warp < start + TILE_ROWS : start < warp + STRIP_ROWS;
      if (warp < own_rows && (meet || !Causal)) visit(start, x, y);
    });
  }

  static METHOD float scale() { return 1 / sqrt((double)Depth); }

  // Those that are not allowed are minus infinity.
  template <class Tile>
  METHOD Strip<TILE_ROWS> scores(const Parts<Depth>& own, int start, Tile& tile) const {
    auto scores = times<Exact, true>(own, tile);
    scores.each([&](float& score, int half, int column, int) {
      const int row = first + scores.row(half), other = start + column;
      const int query = own_keys ? other : row, key = own_keys ? row : other;
      const bool exists = !Ragged | (other < other_rows);
      const bool allowed =
          exists & (!Causal | (key <= query)) & *mask_layout.at(mask, head, query, key);
      score = allowed ? score * scale() : -infinity();
    });
    return scores;
  }
};

// exp(score - top), which is 0 for a hidden score even if all of its row is hidden. NaN wins.
DEVICE float weight_of(float score, float top) {
  asm("max.NaN.f32 %0, %0, 0fFF7FFFFF;" : "+f"(top));  // the lowest finite number
  // `__expf` would keep numbers below 1e-38, at the cost of a tenth of the time.
  float weight;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(weight) : "f"((score - top) * 1.44269504f));
  return weight;
}

// The four threads that share a row all get its total.
template <class Join> DEVICE float over_row(float x, Join join) {
  Pack<float, 1> all{x};
  reduce_lanes<4, 1, true>(all, join);
  return all.at[0];
}

// The softmax is taken on the way: when a row's largest score rises, its sums are scaled down.
template <class Shared>
DEVICE void attend(int block, Layouts of, const float* q, const float* k, const float* v,
                   const bool* mask, const int64* sizes, float* y, float* lse) {
  constexpr int Depth = Shared::depth, ValueDepth = Shared::value_depth;
  const Shared it(block, of, of.b.rows, mask, sizes, false);
  const Parts<Depth> queries = load_strip(Operand<Depth>{q, of.a}, it.head, it.first);
  const Operand<Depth> all_keys{k, of.b};
  const Operand<ValueDepth> all_values{v, of.c};
  Strip<ValueDepth> result{};
  float top[] = {-infinity(), -infinity()}, total[] = {0, 0};
  it.for_visible(all_keys, all_values, [&](int start, auto& keys, auto& values) {
    auto weights = it.scores(queries, start, keys);
    float before[] = {top[0], top[1]};
    weights.each([&](float& score, int half, int, int) { top[half] = fmaxf(top[half], score); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      top[half] = over_row(top[half], [](float a, float b) { return fmaxf(a, b); });
      total[half] *= before[half] = weight_of(before[half], top[half]);
    }
    weights.each([&](float& x, int half, int, int) { total[half] += x = weight_of(x, top[half]); });
    const auto more = times<Shared::exact, false, TILE_ROWS>(weights, values);
    result.each([&](float& x, int half, int, int n) { x = fmaf(x, before[half], more[n]); });
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    total[half] = over_row(total[half], [](float a, float b) { return a + b; });
    const int row = it.first + result.row(half);
    if (row < of.a.rows && threadIdx.x % 4 == 0)
      lse[(int64)it.head * of.a.rows + row] = top[half] + logf(total[half]);
    total[half] = total[half] == 0 ? 0 : 1 / total[half];
  }
  result.each([&](float& x, int half, int, int) { x *= total[half]; });
  store_strip(y, of.a, it.head, it.first, result);
}

// With own rows (q, g) and the others (k, v), the gradient of q. The other way round, those of k
// and v. `g` is the result's gradient, and `mean` is each query's sum of g times the result.
template <class Shared, class... Values>
DEVICE void attend_back(int block, Layouts of, const float* a, const float* b, const float* c,
                        const float* d, const float* lse, const float* mean, const bool* mask,
                        const int64* sizes, float* of_a, Values*... of_values) {
  constexpr bool OwnKeys = sizeof...(Values);
  constexpr int Depth = Shared::depth, ValueDepth = Shared::value_depth;
  const int queries = OwnKeys ? of.c.rows : of.a.rows;
  const Shared it(block, of, of.c.rows, mask, sizes, OwnKeys);
  const Parts<Depth> scoring = load_strip(Operand<Depth>{a, of.a}, it.head, it.first);
  const Parts<ValueDepth> pulling = load_strip(Operand<ValueDepth>{b, of.b}, it.head, it.first);
  const Operand<Depth> all_scored{c, of.c};
  const Operand<ValueDepth> all_pulled{d, of.d};
  Strip<Depth> first{};
  Strip<ValueDepth> second{};
  it.for_visible(all_scored, all_pulled, [&](int start, auto& scored, auto& pulled) {
    const auto query = [&](int half, int column) {
      return (int64)it.head * queries +
             minimum(OwnKeys ? start + column : it.first + first.row(half), queries - 1);
    };
    auto weights = it.scores(scoring, start, scored);
    weights.each([&](float& x, int half, int column, int) {
      x = weight_of(x, lse[query(half, column)]);
      // At most 1: a huge score may round to well above its row's log-sum-exp.
      asm("min.NaN.f32 %0, %0, 0f3F800000;" : "+f"(x));
    });
    if constexpr (OwnKeys) second += times<Shared::exact, false, TILE_ROWS>(weights, pulled);
    auto slopes = times<Shared::exact, true>(pulling, pulled);
    slopes.each([&](float& x, int half, int column, int n) {
      x = weights[n] * (x - mean[query(half, column)]);
    });
    first += times<Shared::exact, false, TILE_ROWS>(slopes, scored);
  });
  first.each([&](float& x, int, int, int) { x *= it.scale(); });
  store_strip(of_a, of.a, it.head, it.first, first);
  (store_strip(of_values, of.b, it.head, it.first, second), ...);
}
