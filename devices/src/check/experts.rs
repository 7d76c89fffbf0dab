//! The cases of the operations that only mixtures of experts and quantised weights need.

use super::cases::destination;
use super::grouped::{IDLE_SECOND, groups};
use super::scene::{Case, RowLayout, Scene};
use crate::fp8::RUN;
use crate::{
    Clamp, DType, ExpertActivation, ExpertGlu, Matrix, NO_INDEX, Op, Packing, SortChoices, Stack,
    TopK, Write, random,
};

const CLAMP: Clamp = Clamp { limit: 3.0, slope: 1.7 };
const HEADS: usize = 3;

const ACTIVATIONS: [ExpertActivation; 3] =
    [ExpertActivation::Silu, ExpertActivation::GeluTanh, ExpertActivation::Clamped(CLAMP)];

pub(super) fn all() -> Vec<Case> {
    let makers: [fn(&mut Scene, usize, usize) -> Op; 6] =
        [sort_choices, collect, sink, sink_backward, row_gate, row_gate_backward];
    let mut cases: Vec<Case> = Vec::new();
    let shapes =
        [(RowLayout::Padded, 270, 16), (RowLayout::Dense, 11, 299), (RowLayout::Skewed, 5, 3)];
    for (layout, rows, cols) in shapes {
        for make in makers {
            cases.push(Box::new(move |scene| {
                scene.layout = layout;
                vec![make(scene, rows, cols)]
            }));
        }
        for (make, activation) in [expert_glu, expert_glu_backward]
            .into_iter()
            .flat_map(|it| ACTIVATIONS.map(|activation| (it, activation)))
        {
            cases.push(Box::new(move |scene| {
                scene.layout = layout;
                vec![make(scene, rows, cols, activation)]
            }));
        }
        for (make, is_normalized) in
            [route, route_backward].into_iter().flat_map(|it| [(it, true), (it, false)])
        {
            cases.push(Box::new(move |scene| {
                scene.layout = layout;
                vec![make(scene, rows.min(19), cols, TopK { count: cols.min(4), is_normalized })]
            }));
        }
    }
    for packing in [Packing::Nf4, Packing::Fp8, Packing::Mxfp4, Packing::Fp8Run] {
        cases.push(Box::new(move |scene| vec![dequantize(scene, packing)]));
    }
    cases
}

fn row_gate(scene: &mut Scene, rows: usize, cols: usize) -> Op {
    let gate = scene.random(rows, 1, 3.0);
    let x = scene.random(rows, cols, 1.0);
    Op::RowGate { out: destination(scene, rows, cols, Write::Set), gate, x }
}

fn row_gate_backward(scene: &mut Scene, rows: usize, cols: usize) -> Op {
    let gate = destination(scene, rows, 1, Write::Add);
    let x = scene.random(rows, cols, 1.0);
    Op::RowGateBackward { gate, x, dy: destination(scene, rows, cols, Write::Add) }
}

/// Far from zero, and so coarse that there are ties.
fn logits(scene: &mut Scene, rows: usize, cols: usize) -> Matrix {
    let value = |row, col| 96.0 + (6.0 * random::signed(row as u64, col as u64)).round() / 2.0;
    scene.table((rows, cols), scene.dtype, value)
}

fn route(scene: &mut Scene, rows: usize, cols: usize, choice: TopK) -> Op {
    let logits = logits(scene, rows, cols);
    Op::Route { weights: destination(scene, rows, cols, Write::Set), logits, choice }
}

fn route_backward(scene: &mut Scene, rows: usize, cols: usize, choice: TopK) -> Op {
    let logits = logits(scene, rows, cols);
    let d_weights = scene.random(rows, cols, 1.0);
    Op::RouteBackward { logits: scene.output(logits), d_weights, choice }
}

/// The weights of three experts, and `rows` different pairs, of which the second is none.
fn glu(scene: &mut Scene, rows: usize, cols: usize, activation: ExpertActivation) -> ExpertGlu {
    let pair = |row: usize, col: usize| match row {
        1 => NO_INDEX as f32,
        _ => [(rows - row) / 2, row % 3][col] as f32,
    };
    ExpertGlu {
        gate_up: scene.random(rows, 2 * cols, 5.0),
        activation,
        scale: 0.6,
        weights: scene.random(rows, 3, 1.0),
        pairs: scene.table((rows, 2), DType::U32, pair),
    }
}

fn expert_glu(scene: &mut Scene, rows: usize, cols: usize, activation: ExpertActivation) -> Op {
    let glu = glu(scene, rows, cols, activation);
    Op::ExpertGlu { out: destination(scene, rows, cols, Write::Add), glu }
}

fn expert_glu_backward(
    scene: &mut Scene,
    rows: usize,
    cols: usize,
    activation: ExpertActivation,
) -> Op {
    let glu = glu(scene, rows, cols, activation);
    scene.output(glu.gate_up);
    let dy = scene.random(rows, cols, 1.0);
    Op::ExpertGluBackward { glu, dy, d_weights: destination(scene, rows, 3, Write::Add) }
}

/// Some tokens have no expert, some more than they may, and the second expert has no token.
fn sort_choices(scene: &mut Scene, tokens: usize, experts: usize) -> Op {
    const MOST: usize = 2;
    let experts = experts.min(37);
    let weight = |token: usize, expert: usize| {
        let is_chosen = random::unit(token as u64, expert as u64) * (experts as f32) < 1.7;
        f32::from(is_chosen && expert != 1)
    };
    let weights = scene.table((tokens, experts), scene.dtype, weight);
    let mut table = |rows, cols| {
        let table = scene.blank(rows, cols, DType::U32);
        scene.output_within(table, 0.0)
    };
    Op::SortChoices(SortChoices {
        weights,
        pairs: table(tokens * MOST, 2),
        slots: table(tokens, MOST),
        offsets: table(1, experts + 1),
        picks: {
            let picks = scene.blank(tokens, MOST, DType::U32);
            scene.scratch(picks)
        },
    })
}

/// Some slots are before `x`'s rows and some after them, and some rows have none of those.
fn collect(scene: &mut Scene, rows: usize, cols: usize) -> Op {
    let slots = scene.table((rows, 3), DType::U32, |row, col| (3 * row + 2 * col) as f32);
    let out = destination(scene, rows, cols, Write::Add);
    let x = scene.random(rows, cols, 1.0);
    Op::Collect { out, x, slots, first: 2 }
}

struct SinkScores {
    lse: Matrix,
    sinks: Matrix,
}

fn scores(scene: &mut Scene, rows: usize) -> SinkScores {
    let value = |head, row| 4.0 * random::signed(head as u64, row as u64);
    SinkScores {
        lse: scene.table((HEADS, rows), DType::F32, value),
        sinks: scene.random(1, HEADS, 2.0),
    }
}

fn sink(scene: &mut Scene, rows: usize, cols: usize) -> Op {
    let SinkScores { lse, sinks } = scores(scene, rows);
    let out = destination(scene, rows, HEADS * cols, Write::Add);
    Op::Sink { out, lse: scene.output(lse), sinks }
}

fn sink_backward(scene: &mut Scene, rows: usize, cols: usize) -> Op {
    let SinkScores { lse, sinks } = scores(scene, rows);
    let [out, d_out] = [(); 2].map(|()| scene.random(rows, HEADS * cols, 1.0));
    scene.dtype = DType::F32;
    Op::SinkBackward { d_sinks: destination(scene, 1, HEADS, Write::Add), d_out, out, lse, sinks }
}

/// Every finite code, over a run and a part of one, for each of three groups.
fn dequantize(scene: &mut Scene, packing: Packing) -> Op {
    let mut bytes = Vec::new();
    for run in 0..2 * IDLE_SECOND.len() {
        let is_nan = |code: u8| packing.code_bytes(1) == 1 && code & 0x7f == 0x7f;
        let codes = (0..packing.code_bytes(RUN)).map(|at| (37 * at + at / 256 + run) as u8);
        bytes.extend(codes.map(|code| if is_nan(code) { 1 } else { code }));
        for group in 0..RUN / packing.group() {
            match packing {
                Packing::Mxfp4 => bytes.push((120 + (group + run) % 9) as u8),
                _ => bytes.extend((0.013 * (1 + group + run) as f32).to_le_bytes()),
            }
        }
        bytes.resize((run + 1) * packing.run_bytes(), 0);
    }
    let runs = scene.codes(&bytes, packing.run_bytes(), DType::E4M3);
    let out = scene.random(64 * IDLE_SECOND.len(), 38, 1.0);
    let [out, runs] =
        [scene.output_within(out, 0.0), runs].map(|all| Stack::cut(all, IDLE_SECOND.len()));
    Op::Dequantize { out, runs, packing, groups: Some(groups(scene, IDLE_SECOND)) }
}
