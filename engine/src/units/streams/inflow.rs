//! How what the unit before has left in the usual residual stream goes into the gated ones.

use rpipe_devices::{GroupOp, Matrix, Op, Write};

use crate::border::{Carried, Crossing};
use crate::error::Result;
use crate::pass::{Ops, Workspace};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Inflow {
    /// Every stream starts as a copy of it.
    Embedding,
    /// It is added to each stream, times that stream's gate.
    Output,
    /// There is nothing to add.
    Nothing,
}

/// A unit's way into the streams.
#[derive(Clone, Copy)]
pub(super) struct StreamEntry {
    pub inflow: Inflow,
    pub count: usize,
    pub hidden: usize,
}

/// The saved output, and its gates.
#[derive(Clone, Copy)]
pub(super) struct InflowBuffers {
    output: Matrix,
    gates: Matrix,
}

impl StreamEntry {
    /// That of all streams.
    pub fn width(self) -> usize {
        self.count * self.hidden
    }

    /// The carried gates, or their gradient.
    pub fn gates(self, ops: &Ops) -> Matrix {
        ops.carry[Carried::StreamGates].col_range(0..self.count)
    }

    /// With room to spare, which keeps the tensors after them aligned.
    pub fn gate_crossing(self) -> Crossing {
        Crossing::new(Carried::StreamGates, self.count.next_multiple_of(8))
    }

    pub fn takes(self) -> Vec<Crossing> {
        let streams = Crossing::new(Carried::Streams, self.width());
        match self.inflow {
            Inflow::Embedding => Vec::new(),
            Inflow::Output => vec![streams, self.gate_crossing()],
            Inflow::Nothing => vec![streams],
        }
    }

    pub fn gives(self) -> Vec<Crossing> {
        let streams = Crossing::new(Carried::Streams, self.width());
        Vec::from_iter((self.inflow == Inflow::Embedding).then_some(streams))
    }

    pub fn buffers(self, workspace: &mut Workspace) -> InflowBuffers {
        let mut saved =
            |width| workspace.saved(if self.inflow == Inflow::Output { width } else { 0 });
        InflowBuffers { output: saved(self.hidden), gates: saved(self.count) }
    }

    /// Brings the streams up to date, and gives them.
    pub fn forward(self, ops: &mut Ops, b: InflowBuffers, x: Matrix) -> Result<Matrix> {
        let streams = ops.carry[Carried::Streams];
        match self.inflow {
            Inflow::Embedding => {
                for start in (0..self.width()).step_by(self.hidden) {
                    ops.run(Op::Copy { out: streams.col_range(start..start + self.hidden), x })?;
                }
            }
            Inflow::Output => {
                let factors = self.gates(ops);
                ops.save(b.output, x)?;
                ops.save(b.gates, factors)?;
                ops.run(Op::Groups(GroupOp::Multiply {
                    out: streams,
                    x,
                    factors,
                    write: Write::Add,
                }))?;
            }
            Inflow::Nothing => {}
        }
        Ok(streams)
    }

    /// From the gradient of the streams to `dx`, and to that of the gates.
    pub fn backward(self, ops: &mut Ops, b: InflowBuffers, dx: Matrix) -> Result<()> {
        let d_streams = ops.carry[Carried::Streams];
        let factors = match self.inflow {
            Inflow::Nothing => return Ok(()),
            Inflow::Embedding => None,
            Inflow::Output => {
                let out = self.gates(ops);
                ops.run(Op::Groups(GroupOp::Dots { out, a: d_streams, b: b.output }))?;
                Some(b.gates)
            }
        };
        ops.run(Op::Groups(GroupOp::Sum { out: dx, x: d_streams, factors }))
    }
}
