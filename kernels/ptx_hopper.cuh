// Hopper's own instructions: TMA with its mbarriers, clusters with their distributed shared memory, and wgmma.
#pragma once

// Completes a phase when `arrivals` threads have arrived and every expected byte has landed.
struct MBarrier {
    u64 state;

    DEVICE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    DEVICE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    // Phases count from 0.
    DEVICE void await(int phase) {
        asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "@!done bra again;}"
                     ::"r"(shared_address(this)), "r"(phase & 1) : "memory");
    }
};

DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// L2's policies, as `createpolicy` encodes them.
enum Eviction : u64 { EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000 };

// Starts copying one box of a tensor, given by its last two coordinates.
template <int DIMENSIONS>
DEVICE void tma_load(u8* to, const TensorMap& map, int inner, int outer, MBarrier* landed, Eviction eviction) {
#define TMA_LOAD(rank, zeros)                                                                                     \
    if (DIMENSIONS == rank)                                                                                       \
        asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"   \
                     ".L2::cache_hint [%3], [%0, {" zeros ", %1, %2}], [%4], %5;" ::"l"(&map), "r"(inner),        \
                     "r"(outer), "r"(shared_address(to)), "r"(shared_address(landed)), "l"((u64)eviction)         \
                     : "memory")
    TMA_LOAD(3, "0");
    TMA_LOAD(5, "0, 0, 0");
}

DEVICE void prefetch_to_l2(const void* from, u32 bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// The two halves of a cluster's barrier. It orders nothing but `MBarrier::init`.
DEVICE void cluster_arrive() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}

DEVICE void cluster_await() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Distributed shared memory: writes to the same place in another block of the cluster, and counts the bytes on that
// block's barrier.
DEVICE void dsmem_store(float* to, MBarrier* landed, int peer, const float (&values)[4]) {
    asm volatile("{.reg .b32 to, landed; mapa.shared::cluster.u32 to, %0, %2;"
                 "mapa.shared::cluster.u32 landed, %1, %2;"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3,%4,%5,%6}, [landed];}"
                 ::"r"(shared_address(to)), "r"(shared_address(landed)), "r"(peer), "f"(values[0]), "f"(values[1]),
                 "f"(values[2]), "f"(values[3]) : "memory");
}

// A warpgroup's new count of registers a thread. One that asks for more waits until others have given them up.
template <int COUNT>
DEVICE void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Keeps the compiler from moving a register's reads and writes across the wgmma fences.
DEVICE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void fence_operand(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_await() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

#if FP16
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 "
#else
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 "
#endif
#define NAMES_8 "%0,%1,%2,%3"
#define NAMES_16 NAMES_8 ",%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_64 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_96 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_128 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_160 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_192 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_224 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_256 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define ACC_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define ACC_16(i) ACC_8(i), ACC_8(i + 4)
#define ACC_32(i) ACC_16(i), ACC_16(i + 8)
#define ACC_64(i) ACC_32(i), ACC_32(i + 16)
#define ACC_96(i) ACC_64(i), ACC_32(i + 32)
#define ACC_128(i) ACC_64(i), ACC_64(i + 32)
#define ACC_192(i) ACC_128(i), ACC_64(i + 64)
#define ACC_256(i) ACC_128(i), ACC_128(i + 64)

// One warpgroup's d[64 x N] += a[64 x 16] b[16 x N], with a in registers and b behind a descriptor.
template <int N, bool TRANSPOSED>
DEVICE void wgmma(float (&d)[N / 2], const u32 (&a)[4], u64 b) {
#define WGMMA_CASE(n, operands)                                                                                   \
    if constexpr (N == n)                                                                                         \
        asm volatile(WGMMA(n) "{" NAMES_##n "}, " operands ";"                                                    \
                     : ACC_##n(0)                                                                                 \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)TRANSPOSED))
    static_assert(N == 96 || N == 192 || N >= 8 && N <= 256 && (N & (N - 1)) == 0);
    WGMMA_CASE(8, "{%4,%5,%6,%7}, %8, 1, 1, 1, %9");
    WGMMA_CASE(16, "{%8,%9,%10,%11}, %12, 1, 1, 1, %13");
    WGMMA_CASE(32, "{%16,%17,%18,%19}, %20, 1, 1, 1, %21");
    WGMMA_CASE(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37");
    WGMMA_CASE(96, "{%48,%49,%50,%51}, %52, 1, 1, 1, %53");
    WGMMA_CASE(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69");
    WGMMA_CASE(192, "{%96,%97,%98,%99}, %100, 1, 1, 1, %101");
    WGMMA_CASE(256, "{%128,%129,%130,%131}, %132, 1, 1, 1, %133");
}

// The same for N = 64, with a behind a descriptor too.
DEVICE void wgmma_shared(float (&d)[32], u64 a, u64 b) {
    asm volatile(WGMMA(64) "{" NAMES_64 "}, %32, %33, 1, 1, 1, 0, 0;" : ACC_64(0) : "l"(a), "l"(b));
}
