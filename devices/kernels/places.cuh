// How the chunks of a matrix are dealt out, one to a thread.
#pragma once

#include "chunks.cuh"

constexpr int ELEMENTWISE_THREADS = 256;

// This thread's chunk, when those of rows `cols` wide are dealt out in order.
struct Place {
    i64 row, col, left;

    DEVICE explicit Place(i64 cols) {
        const u64 index = (u64)blockIdx.x * ELEMENTWISE_THREADS + threadIdx.x;
        const u64 per_row = (cols + CHUNK - 1) / CHUNK;
        row = index / per_row;
        col = (index - row * per_row) * CHUNK;
        left = cols - col;
    }

    template <typename T>
    DEVICE T* in(View<T> matrix) const {
        return matrix.at(row, col);
    }

    template <typename T>
    DEVICE Chunk read(View<T> matrix) const {
        return load_chunk(in(matrix), left);
    }
};
