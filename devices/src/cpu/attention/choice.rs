//! Choosing the blocks of keys that each query sees.

use crate::cpu::rowwise::rows;
use crate::cpu::view::MatrixView;
use crate::{ChooseBlocks, KEY_BLOCK};

const WORD_BITS: usize = u32::BITS as usize;

pub fn choose_blocks(choice: ChooseBlocks) {
    let [chosen, scores] = [choice.chosen, choice.scores].map(MatrixView::from);
    let heads = choice.heads();
    let mut shape = chosen;
    shape.cols = scores.cols.max(1);
    rows!(shape, |row, [sums, spare]| {
        let keys = choice.first_position + row + 1;
        let whole = keys / KEY_BLOCK;
        let words = chosen.indices_mut(row);
        words.fill(0);
        let mut choose = |block: usize| words[block / WORD_BITS] |= 1 << (block % WORD_BITS);
        if !keys.is_multiple_of(KEY_BLOCK) {
            choose(whole);
        }
        if whole <= choice.count {
            return (0..whole).for_each(choose);
        }
        let sums = &mut sums[..whole];
        let spare = &mut spare[..whole];
        sums.fill(0.0);
        for head in 0..heads {
            let scores = scores.read(row * heads + head, 0, spare);
            sums.iter_mut().zip(scores).for_each(|(sum, score)| *sum += score.max(0.0));
        }
        spare.copy_from_slice(sums);
        let least = *spare.select_nth_unstable_by(whole - choice.count, f32::total_cmp).1;
        let mut ties = choice.count - sums.iter().filter(|&&sum| sum > least).count();
        for (block, &sum) in sums.iter().enumerate() {
            if sum > least || sum == least && ties > 0 {
                ties -= usize::from(sum == least);
                choose(block);
            }
        }
    });
}

/// The blocks that some words of a row of [`ChooseBlocks::chosen`] have.
#[inline(always)]
pub(super) fn blocks_in(
    chosen: MatrixView<'_>,
    row: usize,
    words: std::ops::Range<usize>,
) -> impl Iterator<Item = usize> {
    words.flat_map(move |word| {
        let any = |bits: usize| (bits != 0).then_some(bits);
        let rests =
            std::iter::successors(any(chosen.index(row, word)), move |it| any(it & (it - 1)));
        rests.map(move |bits| word * WORD_BITS + bits.trailing_zeros() as usize)
    })
}
