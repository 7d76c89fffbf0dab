//! Keys and values that one layer makes and later layers reuse. They travel in the carry, and going back
//! it sums their gradients.

use rpipe_devices::{Matrix, Op};

use crate::arch::{Attention, KvSharing};
use crate::border::{Carried, Crossing};
use crate::error::Result;
use crate::pass::{Destination, Ops};

#[derive(Clone, Copy)]
pub(super) struct SharedKv {
    sharing: KvSharing,
    tensor: Carried,
    width: usize,
}

impl SharedKv {
    pub fn of(attention: &Attention) -> Option<Self> {
        let tensor = if attention.window.is_some() { Carried::SlidingKv } else { Carried::FullKv };
        Some(Self { sharing: attention.sharing?, tensor, width: 2 * attention.kv_width() })
    }

    pub fn taken(self) -> Option<Crossing> {
        (self.sharing != KvSharing::Gives).then(|| Crossing::new(self.tensor, self.width))
    }

    pub fn given(self) -> Option<Crossing> {
        (self.sharing == KvSharing::Gives).then(|| Crossing::new(self.tensor, self.width))
    }

    /// The last columns of a matrix of queries, keys and values.
    fn within(self, qkv: Matrix) -> Matrix {
        qkv.col_range(qkv.cols() - self.width..qkv.cols())
    }

    /// Hands on the keys and values of `qkv`, or fills them in.
    pub fn forward(self, ops: &mut Ops, qkv: Matrix) -> Result<()> {
        let own = self.within(qkv);
        let carried = ops.carry[self.tensor].col_range(0..self.width);
        ops.run(match self.sharing {
            KvSharing::Gives => Op::Copy { out: carried, x: own },
            KvSharing::Reuses { .. } => Op::Copy { out: own, x: carried },
        })
    }

    pub fn backward(self, ops: &mut Ops, d_qkv: Matrix) -> Result<()> {
        let own = self.within(d_qkv);
        let carried = ops.carry[self.tensor].col_range(0..self.width);
        match self.sharing {
            KvSharing::Gives => ops.put(Destination::add(own), carried),
            KvSharing::Reuses { is_last: true } => ops.put(Destination::set(carried), own),
            KvSharing::Reuses { is_last: false } => ops.put(Destination::add(carried), own),
        }
    }
}
