// How a pair's second product waits for its first, and who clears the counters afterwards.

// Tells all programs of an item's outputs, in chunks of 16 bytes, once they are stored.
INLINE void report(const Arguments& a, Shared& s, Place slot, int lane) {
  wait(s.finished[slot.index], slot.lap);
  const Item& item = s.items[slot.index];
  constexpr int CHUNKS = GATED<ACTIVATION> ? 16 : 32;
  const int chunks = min(CHUNKS, a.products[0].n / 8 - CHUNKS * item.span);
  if (lane == 0)
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;"
                 ::"l"(a.counters->chunks + item.expert), "r"(item.count * chunks) : "memory");
  __syncwarp();
}

// The first `ready` experts are known to be whole. One look serves the next 32.
INLINE void await_expert(const Arguments& a, Shared& s, int expert, int& ready) {
  while (ready <= expert) {
    const int e = min(ready + int(threadIdx.x % 32), a.num_experts - 1);
    u32 chunks;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(chunks) : "l"(a.counters->chunks + e) : "memory");
    const u32 whole = __ballot_sync(ALL, chunks == u32(s.counts[e]) * (a.products[0].n / 8));
    __syncwarp();
    ready += __clz(__brev(~whole));
  }
}

// Each gathering warp ends with this. When the last does, every ticket has been drawn, and every
// report has been seen by an item that needed it.
INLINE void leave(const Arguments& a) {
  const u32 lane = threadIdx.x % 32, last = 3 * gridDim.x - 1;
  u32 earlier = 0;
  if (lane == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier) : "l"(&a.counters->leavers), "r"(last) : "memory");
  if (uniform(earlier) != last) return;
  __syncwarp();
  a.counters->tickets = 0;
  for (int e = lane; e < a.num_experts; e += 32) a.counters->chunks[e] = 0;
}
