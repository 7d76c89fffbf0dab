//! The cases of the operations on groups of columns, and of the curves of their gates.

use super::cases::destination;
use super::scene::{Case, RowLayout, Scene};
use crate::{GateCurve, GateFunction, GroupOp, Op, Write};

#[derive(Clone, Copy)]
struct GroupShape {
    rows: usize,
    groups: usize,
    width: usize,
}

pub(super) fn all() -> Vec<Case> {
    let makers: [fn(&mut Scene, GroupShape) -> GroupOp; 8] = [
        |scene, shape| multiply(scene, shape, shape.rows, shape.width, Write::Add),
        |scene, shape| multiply(scene, shape, 1, shape.cols(), Write::Set),
        |scene, shape| dots(scene, shape, shape.width),
        |scene, shape| dots(scene, shape, shape.cols()),
        |scene, shape| sum(scene, shape, true),
        |scene, shape| sum(scene, shape, false),
        gated_mean,
        gated_mean_backward,
    ];
    let functions = [GateFunction::Silu, GateFunction::Sigmoid, GateFunction::SigmoidOfRoot];
    let mut cases: Vec<Case> = Vec::new();
    for (layout, shape) in [
        (RowLayout::Padded, GroupShape { rows: 9, groups: 4, width: 264 }),
        (RowLayout::Skewed, GroupShape { rows: 5, groups: 3, width: 11 }),
        (RowLayout::Dense, GroupShape { rows: 37, groups: 6, width: 1 }),
    ] {
        for make in makers {
            cases.push(Box::new(move |scene| {
                scene.layout = layout;
                vec![Op::Groups(make(scene, shape))]
            }));
        }
        for (function, goes_back) in functions.into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            cases.push(Box::new(move |scene| {
                scene.layout = layout;
                vec![curve(scene, shape, function, goes_back)]
            }));
        }
    }
    cases.push(Box::new(|scene| {
        let shape = GroupShape { rows: 1, groups: 45, width: 1 };
        vec![curve(scene, shape, GateFunction::InverseRoot, false)]
    }));
    cases
}

impl GroupShape {
    fn cols(self) -> usize {
        self.groups * self.width
    }
}

fn multiply(
    scene: &mut Scene,
    shape: GroupShape,
    factor_rows: usize,
    x_cols: usize,
    write: Write,
) -> GroupOp {
    GroupOp::Multiply {
        out: destination(scene, shape.rows, shape.cols(), write),
        x: scene.random(shape.rows, x_cols, 1.0),
        factors: scene.random(factor_rows, shape.groups, 2.0),
        write,
    }
}

fn dots(scene: &mut Scene, shape: GroupShape, b_cols: usize) -> GroupOp {
    GroupOp::Dots {
        out: destination(scene, shape.rows, shape.groups, Write::Set),
        a: scene.random(shape.rows, shape.cols(), 1.0),
        b: scene.random(shape.rows, b_cols, 1.0),
    }
}

fn sum(scene: &mut Scene, shape: GroupShape, has_factors: bool) -> GroupOp {
    GroupOp::Sum {
        out: destination(scene, shape.rows, shape.width, Write::Set),
        x: scene.random(shape.rows, shape.cols(), 1.0),
        factors: has_factors.then(|| scene.random(shape.rows, shape.groups, 2.0)),
    }
}

fn gated_mean(scene: &mut Scene, shape: GroupShape) -> GroupOp {
    GroupOp::GatedMean {
        out: destination(scene, shape.rows, shape.width, Write::Set),
        x: scene.random(shape.rows, shape.cols(), 1.0),
        gates: scene.random(shape.rows, shape.cols(), 4.0),
    }
}

fn gated_mean_backward(scene: &mut Scene, shape: GroupShape) -> GroupOp {
    GroupOp::GatedMeanBackward {
        dx: destination(scene, shape.rows, shape.cols(), Write::Set),
        x: scene.random(shape.rows, shape.cols(), 1.0),
        gates: destination(scene, shape.rows, shape.cols(), Write::Add),
        dy: scene.random(shape.rows, shape.width, 1.0),
    }
}

fn curve(scene: &mut Scene, shape: GroupShape, function: GateFunction, goes_back: bool) -> Op {
    let curve = GateCurve { function, inner: 3.0, outer: 0.7 };
    let x = scene.random(shape.rows, shape.cols(), 1.0);
    if goes_back {
        let dy = scene.random(shape.rows, shape.cols(), 1.0);
        return Op::CurveBackward { x: scene.output(x), dy, curve };
    }
    Op::Curve { out: destination(scene, shape.rows, shape.cols(), Write::Set), x, curve }
}
