// The learner's SwiGLU and its backward pass. A row of gate_up is INTERMEDIATE gates, then as many ups.
#include "prelude.cuh"

DEVICE u64 gate_offset(u64 at) { return at + at / INTERMEDIATE * INTERMEDIATE; }

KERNEL(THREADS) swiglu(const half* gate_up, half* activated, u64 elements) {
    const u64 at = 8 * global_thread();
    if (at >= elements) return;
    float gate[8], up[8];
    load<8>(gate, gate_up + gate_offset(at));
    load<8>(up, gate_up + gate_offset(at) + INTERMEDIATE);
    UNROLL for (int i = 0; i < 8; ++i) gate[i] *= sigmoid(gate[i]) * up[i];
    store<8>(activated + at, gate);
}

// Overwrites gate_up with its gradient.
KERNEL(THREADS) swiglu_backward(half* gate_up, const half* activated_gradient, u64 elements) {
    const u64 at = 8 * global_thread();
    if (at >= elements) return;
    float gate[8], up[8], slope[8];
    load<8>(gate, gate_up + gate_offset(at));
    load<8>(up, gate_up + gate_offset(at) + INTERMEDIATE);
    load<8>(slope, activated_gradient + at);
    UNROLL for (int i = 0; i < 8; ++i) {
        const float open = sigmoid(gate[i]), silu = gate[i] * open;
        gate[i] = slope[i] * up[i] * (open + silu * (1 - open));
        up[i] = slope[i] * silu;
    }
    store<8>(gate_up + gate_offset(at), gate);
    store<8>(gate_up + gate_offset(at) + INTERMEDIATE, up);
}
