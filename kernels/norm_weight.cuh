// What an RMSNorm multiplies by. Zero-centred norms store w and use 1 + w, which has the same gradient.
#pragma once
#include "prelude.cuh"

DEVICE float norm_gain(float weight) { return ZERO_CENTERED_NORMS ? 1 + weight : weight; }
