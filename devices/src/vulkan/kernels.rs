//! The two kernels that move a matrix between a page and a dense tensor, a thread to an element.
//!
//! They work on 32-bit words, which every device has, and so need no support for bf16. Element
//! `index` of the tensor is element `first + index / cols · stride + index % cols` of a run of pages,
//! in which this page has the `length` from `start` on. Rows that touch must be given as one row.

use cubecl::prelude::*;

#[derive(CubeLaunch, CubeType)]
pub(super) struct Placing {
    pub count: u32,
    pub cols: u32,
    pub stride: u32,
    pub first: u32,
    pub start: u32,
    pub length: u32,
}

#[cube(launch)]
pub(super) fn load(page: &[u32], tensor: &mut [u32], at: Placing, #[comptime] is_bf16: bool) {
    let index = ABSOLUTE_POS as u32;
    let place = at.first + index / at.cols * at.stride + index % at.cols;
    if index < at.count && place >= at.start && place < at.start + at.length {
        let place = place - at.start;
        if is_bf16 {
            tensor[index as usize] = (page[(place / 2) as usize] >> (place % 2 * 16)) << 16;
        } else {
            tensor[index as usize] = page[place as usize];
        }
    }
}

#[cube(launch)]
pub(super) fn store(page: &mut [u32], tensor: &[u32], at: Placing, #[comptime] is_bf16: bool) {
    let index = ABSOLUTE_POS as u32;
    let col = index % at.cols;
    let place = at.first + index / at.cols * at.stride + col;
    if index < at.count && place >= at.start && place < at.start + at.length {
        let place = place - at.start;
        if is_bf16 {
            // Of two elements in one word, the first writes both.
            let word = (place / 2) as usize;
            let own = to_bf16(tensor[index as usize]);
            if place & 1 == 0 {
                let mut next = page[word] >> 16;
                if col + 1 < at.cols {
                    next = to_bf16(tensor[index as usize + 1]);
                }
                page[word] = own | (next << 16);
            } else if col == 0 {
                page[word] = (page[word] & 0xffff) | (own << 16);
            }
        } else {
            page[place as usize] = tensor[index as usize];
        }
    }
}

/// Rounds to nearest even, and keeps a NaN.
#[cube]
fn to_bf16(bits: u32) -> u32 {
    let mut rounded = (bits >> 16) | 0x40;
    if (bits & 0x7fff_ffff) <= 0x7f80_0000 {
        rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    }
    rounded
}
