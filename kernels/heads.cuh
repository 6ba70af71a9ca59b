// A row of `qkv` is [QKV_HEADS, HEAD_DIM]: its queries, then its keys, then its values.
#pragma once

constexpr int GROUP_HEADS = HEADS / KV_HEADS;
constexpr int QKV_HEADS = HEADS + 2 * KV_HEADS;
constexpr int Q_WIDTH = HEADS * HEAD_DIM;
constexpr int KV_WIDTH = KV_HEADS * HEAD_DIM;
constexpr int QKV_WIDTH = QKV_HEADS * HEAD_DIM;
