// What the roles of sm90_persistent_gemm share: its arguments, its shared memory and the barriers there.

using u32 = unsigned;
using u64 = unsigned long long;
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr int SLOTS = 4;  // items that are planned and not yet finished
constexpr int WORKERS = 16 / STRIPS;  // warps that multiply
constexpr u32 ALL = 0xFFFFFFFF;
constexpr u32 BASE = BFLOAT ? 0x43004300 : 0x64006400;  // 128 or 1024, to which a code is added
constexpr bool MAY_PAIR = ACTIVATION != NONE;
template <int ACT> constexpr bool GATED = ACT == SILU || ACT == CLAMPED_SWIGLU;
// A stage holds codes, scales, zero points and then the tokens, which start at a multiple of 1024.
constexpr int UNITS = FORMAT == FP8 || FORMAT == INT8 ? 4 : 2;  // of a strip: two words a thread
constexpr int CODE_BYTES = 16 * 256 * UNITS, SCALE_BYTES = 16 * 4 * SCALE_WORDS;
constexpr int ZERO_BYTES = 16 * 32 * ZEROS;
constexpr int WEIGHT_BYTES = CODE_BYTES + SCALE_BYTES + ZERO_BYTES;
static_assert(WEIGHT_BYTES <= TOKENS_AT && TOKENS_AT % 1024 == 0);

struct alignas(64) TensorMap { char opaque[128]; };

struct Product {
  TensorMap codes, scales, zeros;  // int32 [strips of all experts, words]
  const char* x;
  char* out;  // [parts, routes, n]
  const float *outer, *bias;
  u32 row_of_route;                                 // 2 ** 31 / routes in a row of x, rounded up
  u32 x_stride;                                     // in bytes
  int n, steps, strips, outer_period, group_shift;  // 2 ** group_shift steps share a scale
  int band, parts;                                  // K is `parts` times `steps`
};

// Zero between kernels. `chunks` counts what a pair's first product has stored for each expert.
struct Counters { u32 tickets, leavers, chunks[MAX_EXPERTS]; };

struct Arguments {
  Product products[2];        // a pair's second has no activation, and its x is the first's out
  const int *order, *counts;  // sorted routes, or null
  const int *ids, *index;     // a few unsorted routes' experts, or null; as for `moe_gemv`
  Counters* counters;
  int paired, num_tokens, num_routes, num_experts, sorted_long_ago, height, stages;
  float limit;
};
static_assert(sizeof(Product) == 512 && sizeof(Arguments) == 1152);  // as hopper.py packs them

struct Item {
  int second, expert, span, part, count;  // a count of 0 ends the program
  int routes[MAX_HEIGHT];
};

struct Shared {
  uint4 staging[WORKERS][32];
  u64 full[MAX_STAGES], empty[MAX_STAGES], planned[SLOTS], stored[SLOTS], finished[SLOTS];
  Item items[SLOTS];
  // An expert's routes, and the tiles up to and with its own in its group of 32 experts
  int counts[MAX_EXPERTS], ends[MAX_EXPERTS];
  // Routes that came unsorted, listed by expert, and where an expert's start
  short order[MAX_UNSORTED], starts[MAX_EXPERTS];
  int listed;
};
static_assert(sizeof(Shared) <= RING_AT && RING_AT % 1024 == 0);

INLINE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }
INLINE int uniform(int x) { return __shfl_sync(ALL, x, 0); }  // tells the compiler so
// The compiler would work `x` out anew in every step of a loop, but cannot see through a shuffle.
template <typename T> INLINE T kept(T x) { return __shfl_sync(ALL, x, threadIdx.x % 32); }
INLINE int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
INLINE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

INLINE void expect(u64& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address(&barrier)), "r"(arrivals));
}

INLINE void arrive(u64& barrier, bool condition) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0];}"
               ::"r"(address(&barrier)), "r"(u32(condition)) : "memory");
}

// Waiting for lap -1, that is with parity 1 on a fresh barrier, passes at once.
INLINE void wait(u64& barrier, int parity) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;"
               "@!p bra AGAIN;}" ::"r"(address(&barrier)), "r"(parity) : "memory");
}

// A place in a ring. Every role keeps its own, and all pass the same places in the same order.
struct Place {
  int index = 0, lap = 0;
  INLINE void advance(int size) {
    if (++index == size) index = 0, lap ^= 1;
  }
};

INLINE bool is_pair(const Arguments& a) { return MAY_PAIR && a.paired; }
INLINE bool is_second(const Item& item) { return MAY_PAIR && uniform(item.second); }

INLINE int stage_bytes(const Arguments& a) { return TOKENS_AT + 128 * a.height; }

INLINE u32 stage_address(const Arguments& a, Shared& s, Place stage) {
  return address(&s) + RING_AT + stage.index * stage_bytes(a);
}
