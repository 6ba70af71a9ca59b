// One running answer, which the device advances from step to step.
#pragma once
#include "prelude.cuh"

struct alignas(16) DecodeRow {
    int prefix_tokens;  // cached in pages that it shares, the last of which may be partly unused
    int own_tokens;     // cached in its own pages; the token that it feeds goes after them
    int steps_left;     // in this burst; 0 for a row that has stopped, or is padding
    int table;          // where its page numbers start: the prefix's, then its own

    DEVICE bool running() const { return steps_left > 0; }
};

// In a pass with drafts, the slots that a row has: its newest token's, and then its drafts'.
struct alignas(8) SlotSpan {
    int first;
    int count;
};
