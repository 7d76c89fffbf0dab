//! The cases of the matmuls that give each group of rows its own weights.

use super::cases::destination;
use super::scene::{Case, RowLayout, Scene};
use crate::{DType, GroupedMatMul, Op, RowGroups, Stack, Write};

/// The rows of three groups: two ragged tiles, none, and a few.
pub(super) const IDLE_SECOND: &[usize] = &[150, 0, 5];

pub(super) fn all() -> Vec<Case> {
    let mut cases: Vec<Case> = Vec::new();
    // Two tiles across and more steps than stages; an adapter's two shapes; and nothing aligned.
    let shapes = [
        (RowLayout::Padded, &[70][..], 136, 136),
        (RowLayout::Dense, IDLE_SECOND, 16, 40),
        (RowLayout::Padded, &[3, 17], 72, 16),
        (RowLayout::Skewed, &[1, 0, 0, 9], 11, 35),
    ];
    for (layout, sizes, cols, depth) in shapes {
        let mut add = |make: Case| {
            cases.push(Box::new(move |scene| {
                scene.layout = layout;
                make(scene)
            }));
        };
        for write in [Write::Set, Write::Add] {
            add(Box::new(move |scene| vec![matmul(scene, sizes, cols, depth, write)]));
        }
        add(Box::new(move |scene| vec![gradient(scene, sizes, depth, cols)]));
        add(Box::new(move |scene| vec![sum_rows(scene, sizes, cols)]));
    }
    cases
}

/// Groups with so many rows in the operands. The first has earlier rows too, and the last row is in none.
pub(super) fn groups(scene: &mut Scene, sizes: &[usize]) -> RowGroups {
    const FIRST: usize = 40;
    let end_of = |count: usize| sizes[..count].iter().sum::<usize>();
    let offset = |_, at: usize| if at == 0 { 7.0 } else { (FIRST + end_of(at)) as f32 };
    let offsets = scene.table((1, sizes.len() + 1), DType::U32, offset);
    RowGroups { offsets, first: FIRST, rows: end_of(sizes.len()) + 1 }
}

/// A forward pass sets, with transposed weights and a bias. A backward pass adds.
fn matmul(scene: &mut Scene, sizes: &[usize], cols: usize, depth: usize, write: Write) -> Op {
    let groups = groups(scene, sizes);
    let count = groups.count();
    let is_forward = write == Write::Set;
    let (b_rows, b_cols) = if is_forward { (cols, depth) } else { (depth, cols) };
    Op::GroupedMatMul(GroupedMatMul {
        out: destination(scene, groups.rows, cols, Write::Add),
        a: scene.random(groups.rows, depth, 1.0),
        b: Stack::cut(scene.random(count * b_rows, b_cols, 1.0), count),
        is_b_transposed: is_forward,
        bias: is_forward.then(|| Stack::cut(scene.random(count, cols, 1.0), count)),
        scale: 0.7,
        write,
        groups,
        sums: crate::Sums::F32,
    })
}

fn gradient(scene: &mut Scene, sizes: &[usize], rows: usize, cols: usize) -> Op {
    let groups = groups(scene, sizes);
    let [a, b] = [rows, cols].map(|cols| scene.random(groups.rows, cols, 1.0));
    Op::GroupedGradient { out: sums(scene, groups, rows, cols), a, b, scale: 0.7, groups }
}

fn sum_rows(scene: &mut Scene, sizes: &[usize], cols: usize) -> Op {
    let groups = groups(scene, sizes);
    let x = scene.random(groups.rows, cols, 1.0);
    Op::GroupedSumRows { out: sums(scene, groups, 1, cols), x, groups }
}

/// An f32 output for each group. Later operands are f32 too.
fn sums(scene: &mut Scene, groups: RowGroups, rows: usize, cols: usize) -> Stack {
    scene.dtype = DType::F32;
    Stack::cut(destination(scene, groups.count() * rows, cols, Write::Add), groups.count())
}
