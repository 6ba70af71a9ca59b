// One running answer, which the device advances from step to step. Mirrors `DecodeRow` on the host.
#pragma once
#include "prelude.cuh"

struct alignas(16) DecodeRow {
    int prefix_tokens;
    int generated;
    int limit;  // the row is over, or is padding, when it has generated this many
    int table;  // where its page numbers start: the prefix's, then its own

    DEVICE bool running() const { return generated < limit; }
};

// How many of a row's team lie before and after it. Mirrors `Seat` on the host.
struct alignas(8) Seat {
    int before;
    int after;
};
