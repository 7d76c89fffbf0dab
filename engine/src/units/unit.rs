//! The unit: all that planning and execution know of a model.

use rpipe_devices::{BumpAllocator, DType, Matrix, Tiling};

use super::decoding::Decoding;
use super::weights::UnitWeights;
use crate::border::Crossing;
use crate::error::Result;
use crate::pass::{Flops, Ops, Workspace};

/// A link in a model's chain. It takes and gives `[tokens, hidden]`, and perhaps a [`Carry`](crate::border::Carry); the last
/// one gives the losses.
pub(crate) trait Unit: Send + Sync {
    fn weights(&self) -> &UnitWeights;

    /// The arithmetic for one token of a row this long. A flop in f16 sums or with 8-bit factors
    /// counts for `fast`.
    fn flops(&self, row_length: f64, fast: f64) -> Flops;

    /// For one token, where that is far more than a dense layer's share.
    fn traffic(&self) -> MemoryTraffic {
        MemoryTraffic::default()
    }

    /// The most tokens that it takes in one tile, if more would repeat all of its operations.
    fn most_tokens_at_once(&self) -> Option<usize> {
        None
    }

    /// Takes from `workspace` what the passes will, so that it can be measured.
    fn reserve(&self, workspace: &mut Workspace);

    /// Turns `x` from input to output, and saves in `workspace` what the backward pass reads. It may
    /// leave out whichever of the two is not the [`Ops::goal`].
    fn forward(&self, ops: &mut Ops, workspace: &mut Workspace, x: Matrix) -> Result<()>;

    /// Adds to the weights' gradients. If anything before it is trained, it also turns `dx` from the
    /// output's gradient to the input's.
    fn backward(&self, ops: &mut Ops, workspace: &mut Workspace, dx: Matrix) -> Result<()>;

    /// What it takes from earlier units or from the host, beside the residual stream.
    fn takes(&self) -> Vec<Crossing> {
        Vec::new()
    }

    /// What it makes anew for later units.
    fn gives(&self) -> Vec<Crossing> {
        Vec::new()
    }

    /// Whether it draws from a generator that the whole process shares.
    fn shares_generator(&self) -> bool {
        false
    }

    /// How many values of each token it keeps while text is generated.
    fn cache_width(&self) -> usize {
        0
    }

    /// The bytes that it keeps of all tokens together, while a text of up to so many is generated.
    fn state_bytes(&self, _: DType, _capacity: usize) -> usize {
        0
    }

    /// [`Unit::forward`] for the output alone, on the newest tokens of some texts. The LM head's units are
    /// given one token of each, and write its logits.
    fn decode(
        &self,
        ops: &mut Ops,
        workspace: &mut Workspace,
        x: Matrix,
        _: Decoding,
    ) -> Result<()> {
        self.forward(ops, workspace, x)
    }
}

/// The values that are read and written outside a unit's large matmuls, in each pass.
#[derive(Clone, Copy, Default)]
pub(crate) struct MemoryTraffic {
    pub forward: f64,
    pub backward: f64,
}

/// [`Unit::forward`] or [`Unit::backward`].
pub(crate) type Direction =
    fn(&(dyn Unit + 'static), &mut Ops, &mut Workspace, Matrix) -> Result<()>;

/// The size of a unit's [`Workspace`].
pub(crate) struct WorkspaceBytes {
    pub saved: usize,
    /// The part of `saved` that is attention's output.
    pub attention_output: usize,
    pub scratch: usize,
}

impl Workspace<'_> {
    /// What `unit` needs for this many tokens, all of them loss tokens.
    pub fn measure(unit: &dyn Unit, tokens: usize, dtype: DType, tiling: Tiling) -> WorkspaceBytes {
        let mut attention_output_bytes = 0;
        let mut scratch_bytes = 0;
        let rest = BumpAllocator::measure(|saved| {
            attention_output_bytes = BumpAllocator::measure(|attention_output| {
                scratch_bytes = BumpAllocator::measure(|scratch| {
                    let attention_output = Some(attention_output);
                    unit.reserve(&mut Workspace {
                        saved,
                        attention_output,
                        scratch,
                        tokens,
                        loss_tokens: tokens,
                        dtype,
                        tiling,
                    });
                });
            });
        });
        WorkspaceBytes {
            saved: rest + attention_output_bytes,
            attention_output: attention_output_bytes,
            scratch: scratch_bytes,
        }
    }
}
