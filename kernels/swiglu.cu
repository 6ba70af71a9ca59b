// The learner's SwiGLU, silu(gate) * up, and its backward pass. A thread takes PER_THREAD outputs.
#include "prelude.cuh"

// Where the gate of output `at` lies. Its up projection lies INTERMEDIATE further on.
DEVICE u64 gate_offset(u64 at) { return at + at / INTERMEDIATE * INTERMEDIATE; }

struct SwiGluParams {
    const half* gate_up;  // [rows, 2, INTERMEDIATE]
    half* out;            // [rows, INTERMEDIATE]
    u64 elements;         // of `out`
};

KERNEL(THREADS) swiglu(const SwiGluParams p) {
    const u64 at = PER_THREAD * global_thread();
    if (at >= p.elements) return;
    float gate[PER_THREAD], up[PER_THREAD], out[PER_THREAD];
    load<PER_THREAD>(gate, p.gate_up + gate_offset(at));
    load<PER_THREAD>(up, p.gate_up + gate_offset(at) + INTERMEDIATE);
    UNROLL for (int i = 0; i < PER_THREAD; ++i) out[i] = gate[i] * (sigmoid(gate[i]) * up[i]);
    store<PER_THREAD>(p.out + at, out);
}

struct SwiGluBackwardParams {
    half* gate_up;      // [rows, 2, INTERMEDIATE], overwritten with its gradient
    const half* d_out;  // [rows, INTERMEDIATE]
    u64 elements;       // of `d_out`
};

KERNEL(THREADS) swiglu_backward(const SwiGluBackwardParams p) {
    const u64 at = PER_THREAD * global_thread();
    if (at >= p.elements) return;
    float gate[PER_THREAD], up[PER_THREAD], d_out[PER_THREAD], d_gate[PER_THREAD], d_up[PER_THREAD];
    load<PER_THREAD>(gate, p.gate_up + gate_offset(at));
    load<PER_THREAD>(up, p.gate_up + gate_offset(at) + INTERMEDIATE);
    load<PER_THREAD>(d_out, p.d_out + at);
    UNROLL for (int i = 0; i < PER_THREAD; ++i) {
        const float sigma = sigmoid(gate[i]), silu = gate[i] * sigma;
        d_gate[i] = d_out[i] * up[i] * (sigma + silu * (1 - sigma));
        d_up[i] = d_out[i] * silu;
    }
    store<PER_THREAD>(p.gate_up + gate_offset(at), d_gate);
    store<PER_THREAD>(p.gate_up + gate_offset(at) + INTERMEDIATE, d_up);
}
