// A row of `qkv` has QKV_HEADS heads of HEAD_DIM channels: its queries, then its keys, then its values. If GATED, each
// query is followed by its output gate, as in the checkpoint, and attention's output is multiplied by its sigmoid.
#pragma once
#include "prelude.cuh"

constexpr int GROUP_HEADS = HEADS / KV_HEADS;
constexpr int QKV_HEADS = HEADS + 2 * KV_HEADS;
constexpr int Q_WIDTH = HEADS * HEAD_DIM;
constexpr int KV_WIDTH = KV_HEADS * HEAD_DIM;
constexpr int KEYS_START = (GATED ? 2 : 1) * Q_WIDTH;
constexpr int QKV_WIDTH = KEYS_START + 2 * KV_WIDTH;

// Columns of a row. The gates have no numbers of their own among the heads.
DEVICE int head_start(int head) { return (GATED ? head + min(head, HEADS) : head) * HEAD_DIM; }
DEVICE int gate_start(int query_head) { return head_start(query_head) + HEAD_DIM; }
