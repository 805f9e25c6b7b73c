// From routes to numbered items.

INLINE bool is_unsorted(const Arguments& a) { return MAY_PAIR && STRIPS == 1 && a.ids; }

INLINE int running_sum(int x, int lane) {
  UNROLL for (int d = 1; d < 32; d *= 2) {
    const int below = __shfl_up_sync(ALL, x, d);
    if (lane >= d) x += below;
  }
  return x;
}

// Few routes are not worth the launch that would sort them. Programs may list an expert's routes
// in different orders, which does no harm as they fit one tile: see `needs_sorting`.
INLINE void sort_routes(const Arguments& a, Shared& s) {
  static_assert(STRIPS == 2 || MAX_UNSORTED <= 128 + 32 * WORKERS);
  int expert = threadIdx.x < a.num_routes ? __ldcg(a.ids + threadIdx.x) : -1;
  for (int e = threadIdx.x; e < a.num_experts; e += blockDim.x) s.counts[e] = 0;
  if (threadIdx.x == 0) s.listed = 0;
  __syncthreads();
  if (a.index && expert >= 0) expert = a.index[expert];
  const int place = u32(expert) < a.num_experts ? atomicAdd(s.counts + expert, 1) : -1;
  __syncthreads();
  if (place == 0) s.starts[expert] = atomicAdd(&s.listed, s.counts[expert]);
  __syncthreads();
  if (place >= 0) s.order[s.starts[expert] + place] = threadIdx.x;
}

// All warps do this together, as no weight can be asked for until it is done.
INLINE void count_tiles(const Arguments& a, Shared& s, int lane) {
  if (is_unsorted(a)) sort_routes(a, s);
  for (int e = threadIdx.x; e - lane < a.num_experts; e += blockDim.x) {
    if (e >= a.num_experts) s.counts[e] = 0;
    else if (!is_unsorted(a)) s.counts[e] = a.counts ? __ldcg(a.counts + e) : a.num_tokens;
    s.ends[e] = running_sum(ceil_div(s.counts[e], a.height), lane);
  }
}

struct Found { int second, expert, span, part, first, count, tiles; };

INLINE int items_of_a_tile(const Product& p) { return ceil_div(p.strips, 16) * p.parts; }

// In lane i, `group_end` is the number of tiles that the first 32 (i + 1) experts have.
INLINE Found find_item(const Arguments& a, Shared& s, bool second, int number, int group_end,
                       int lane) {
  const Product& p = a.products[second];
  const int each_tile = items_of_a_tile(p), items = group_end * each_tile;
  const int group = __popc(__ballot_sync(ALL, items <= number));
  if (group) number -= __shfl_sync(ALL, items, group - 1);
  const int before = __popc(__ballot_sync(ALL, s.ends[32 * group + lane] * each_tile <= number));
  const int expert = 32 * group + before, routes = s.counts[expert];
  const int start = before ? s.ends[expert - 1] : 0, tiles = s.ends[expert] - start;
  const u32 within = number - start * each_tile;
  Found f = {second, expert, int(within), 0, 0, routes, tiles};
  if (tiles > 1) {
    // A band of token tiles meets each span of rows together, so that L2 serves all but one.
    const u32 band = within / (p.band * each_tile) * p.band;
    const u32 wide = min(tiles - band, p.band), place = within - band * each_tile;
    // An expert's tiles share its routes evenly.
    const u32 tile = band + place % wide, units = ceil_div(routes, UNIT);
    const u32 each = units / tiles, more = units % tiles;
    f.span = place / wide, f.first = (tile * each + min(tile, more)) * UNIT;
    f.count = min(int(each + (tile < more)) * UNIT, routes - f.first);
  }
  if (second && p.parts > 1) f.part = f.span % u32(p.parts), f.span /= u32(p.parts);
  return f;
}

INLINE void announce(const Arguments& a, Shared& s, Place slot, const Found& f, int lane) {
  Item& item = s.items[slot.index];
  item.second = f.second, item.expert = f.expert, item.count = f.count;
  item.span = f.span, item.part = f.part;
  for (int i = lane; i < f.count; i += 32) {
    if (is_unsorted(a)) item.routes[i] = s.order[s.starts[f.expert] + f.first + i];
    else if (!a.order) item.routes[i] = f.first + i;
    else asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address(item.routes + i)),
                      "l"(a.order + u64(f.expert) * a.num_tokens + f.first + i) : "memory");
  }
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];"
               ::"r"(address(s.planned + slot.index)) : "memory");
  arrive(s.planned[slot.index], true);
}

