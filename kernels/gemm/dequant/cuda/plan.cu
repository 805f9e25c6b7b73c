// Warp 0 of sm90_persistent_gemm: which items a program takes, and when.

// The programs of a pair wait for each other's items. One that has no processor yet must therefore
// own none, so even the first ticket is drawn.
INLINE int first_ticket(const Arguments& a) {
  return is_pair(a) && threadIdx.x == 0 ? atomicInc(&a.counters->tickets, ALL) : blockIdx.x;
}

// Without a pair, one is drawn after each item, and the last leaves the counter at zero again.
INLINE int next_ticket(const Arguments& a, int num_items) {
  const u32 drawn = atomicInc(&a.counters->tickets, is_pair(a) ? ALL : num_items - 1);
  return is_pair(a) ? drawn : gridDim.x + drawn;
}

INLINE void plan(const Arguments& a, Shared& s, int number, int lane) {
  const int group_end = running_sum(32 * lane < a.num_experts ? s.ends[32 * lane + 31] : 0, lane);
  const int tiles = __shfl_sync(ALL, group_end, 31);
  const int firsts = tiles * items_of_a_tile(a.products[0]);
  const int seconds = is_pair(a) ? tiles * items_of_a_tile(a.products[1]) : 0;
  // A ticket takes longer to come than a short item takes to load, so it may buy two:
  // ticket `firsts + i` then stands for the second product's items 2 i and 2 i + 1.
  const bool twos = a.products[1].steps <= 4 && seconds >= 8 * gridDim.x;
  Place slot, stage, before;
  for (bool drawn = true, unreported = false;; before = slot, slot.advance(SLOTS)) {
    number = uniform(number);
    if (drawn && twos && number > firsts) number += number - firsts;
    if (number >= firsts + seconds) {
      wait(s.finished[slot.index], slot.lap ^ 1);
      announce(a, s, slot, {}, lane);
      if (unreported) report(a, s, before, lane);
      return;
    }
    const bool second = MAY_PAIR && number >= firsts;
    const Found found = find_item(a, s, second, number - second * firsts, group_end, lane);
    wait(s.finished[slot.index], slot.lap ^ 1);
    announce(a, s, slot, found, lane);

    const Product& p = a.products[second];
    const int strip = uniform(found.expert * p.strips + 16 * found.span);
    const bool read_once = uniform(found.tiles == 1);
    const int start = uniform(found.part * p.steps), end = start + p.steps;
    // This item may need the one before, and until that is reported it can only fill the ring.
    const int ahead = second && unreported ? min(start + a.stages, end) : end;
    load_weights(a, p, s, stage, strip, start, ahead, read_once);
    if (ahead < end) {
      report(a, s, before, lane), unreported = false;
      load_weights(a, p, s, stage, strip, ahead, end, read_once);
    }
    pdl_wait();
    drawn = !(twos && second && drawn);
    if (!drawn) ++number;
    else if (lane == 0) number = next_ticket(a, firsts);
    if (unreported) report(a, s, before, lane);
    unreported = is_pair(a) && !second;
  }
}
