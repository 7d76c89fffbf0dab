// Element-wise operations that are the same in every precision.
#pragma once

#include "places.cuh"

// The next four only move bits. The host passes an f32 matrix as one twice as wide.
KERNEL(ELEMENTWISE_THREADS, zero, View<u16> out, i64 rows, i64 cols) {
    const Place place(cols);
    if (place.row >= rows) return;
    store_packed(place.in(out), place.left, Packed{});
}

KERNEL(ELEMENTWISE_THREADS, copy, View<u16> out, View<u16> x, i64 rows, i64 cols) {
    const Place place(cols);
    if (place.row >= rows) return;
    store_packed(place.in(out), place.left, load_packed(place.in(x), place.left));
}

KERNEL(ELEMENTWISE_THREADS, gather, View<u16> out, View<u16> x, View<u32> picks, i64 x_rows,
       i64 rows, i64 cols) {
    const Place place(cols);
    if (place.row >= rows) return;
    const i64 pick = load(picks.at(place.row, 0));
    if (pick >= x_rows) return trap();
    store_packed(place.in(out), place.left, load_packed(x.at(pick, place.col), place.left));
}

KERNEL(ELEMENTWISE_THREADS, scatter, View<u16> x, View<u16> out, View<u32> picks, i64 out_rows,
       i64 rows, i64 cols) {
    const Place place(cols);
    if (place.row >= rows) return;
    const i64 pick = load(picks.at(place.row, 0));
    if (pick >= out_rows) return trap();
    store_packed(out.at(pick, place.col), place.left, load_packed(place.in(x), place.left));
}

KERNEL(ELEMENTWISE_THREADS, narrow, View<bf16> out, View<float> x, i64 rows, i64 cols) {
    const Place place(cols);
    if (place.row >= rows) return;
    store_chunk(place.in(out), place.left, load_floats(x.at(place.row, place.col), place.left));
}
