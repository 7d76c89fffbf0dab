//! The residual connection around a sublayer: `x += scale · norm(sublayer(norm(x)))`, with either
//! norm or both, a tile of tokens at a time. Between gated streams it is only `x = sublayer(x)`.

use std::ops::Range;

use rpipe_devices::{DType, GroupOp, Matrix, Op, Region, Write};

use super::activation::Activation;
use super::decoding::Decoding;
use super::linear::Linear;
use super::norm::Norm;
use super::unit::Unit;
use super::weights::UnitWeights;
use crate::arch::names::NormNames;
use crate::arch::{Architecture, Layer, Norms};
use crate::border::{Carried, Crossing};
use crate::error::Result;
use crate::pass::{Destination, Flops, Goal, Ops, Workspace, tiles};
use crate::tensors::Place;

/// Attention, an MLP or a router: what is inside a residual connection.
pub(crate) trait Sublayer: Send + Sync {
    /// Those of one tile.
    type Buffers: Copy;

    /// The most tokens that it works on at once.
    const TILE: usize = usize::MAX;
    /// Whether the units after it read its normed input, and do the adding in its place.
    const HANDS_ON_INPUT: bool = false;

    /// The projection that reads its input.
    fn first_linear(&self) -> &Linear;

    /// Whether its backward pass reads its input.
    fn reads_input(&self) -> bool {
        self.first_linear().is_trained()
    }

    /// As [`Unit::flops`].
    fn flops(&self, needs_input_grad: bool, row_length: f64, fast: f64) -> Flops;

    fn buffers(&self, workspace: &mut Workspace) -> Self::Buffers;

    /// The buffers, just as high as a tile of these tokens needs.
    fn for_tile(buffers: Self::Buffers, _: &Range<usize>) -> Self::Buffers {
        buffers
    }

    /// Saves what the backward pass reads, and writes any `output`. That may be where `input` is, and
    /// `d_input` where `d_output` is, so each pass writes it only once it has read the other.
    fn forward(
        &self,
        ops: &mut Ops,
        buffers: Self::Buffers,
        output: Option<Destination>,
        input: Activation,
    ) -> Result<()>;

    /// Adds to the weights' gradients, and writes any `d_input`. `input` has its values only if
    /// [`Sublayer::reads_input`].
    fn backward(
        &self,
        ops: &mut Ops,
        buffers: Self::Buffers,
        d_input: Option<Destination>,
        d_output: Matrix,
        input: Activation,
    ) -> Result<()>;

    /// As [`Unit::takes`].
    fn takes(&self) -> Vec<Crossing> {
        Vec::new()
    }

    /// As [`Unit::gives`].
    fn gives(&self) -> Vec<Crossing> {
        Vec::new()
    }

    /// As [`Unit::cache_width`].
    fn cache_width(&self) -> usize {
        0
    }

    /// As [`Unit::state_bytes`].
    fn state_bytes(&self, _: DType, _capacity: usize) -> usize {
        0
    }

    /// The forward pass for the newest tokens of some texts, of whose earlier tokens it keeps a cache or a state.
    fn decode(
        &self,
        ops: &mut Ops,
        buffers: Self::Buffers,
        output: Option<Destination>,
        input: Activation,
        _: Decoding,
    ) -> Result<()> {
        self.forward(ops, buffers, output, input)
    }
}

/// All of a residual connection but its sublayer.
pub(crate) struct Connection {
    norm_before: Option<Norm>,
    norm_after: Option<Norm>,
    scale: f32,
    /// See [`has_own_output`].
    has_own_output: bool,
    /// Whether the sublayer's output replaces its input or is added to it.
    write: Write,
    /// What the residual stream is then multiplied by.
    scalar: Option<Place>,
    needs_input_grad: bool,
}

/// Where a sublayer stands.
#[derive(Clone, Copy)]
pub(crate) struct Position<'a> {
    pub layer: &'a Layer,
    /// The prefix of its layer's names.
    pub prefix: &'a str,
    /// Whether anything before it is trained.
    pub needs_input_grad: bool,
    /// Whether it is the last of its layer.
    pub is_last: bool,
}

pub(crate) struct Residual<S> {
    weights: UnitWeights,
    connection: Connection,
    sublayer: S,
}

/// Those of one tile.
#[derive(Clone, Copy)]
struct ResidualBuffers<B> {
    normed: Activation,
    d_normed: Matrix,
    /// The sublayer's output, unless that goes straight into the residual stream.
    output: Matrix,
    /// That output once it is normed; going back, the gradient of either.
    spare: Matrix,
    d_output: Matrix,
    norm: Region,
    sublayer: B,
}

/// Whether a sublayer's output needs a buffer, as its last matmul cannot add it to the residual stream.
pub(crate) fn has_own_output(layer: &Layer) -> bool {
    matches!(layer.norms, Norms::After | Norms::Both) || layer.residual_scale != 1.0
}

impl Connection {
    pub fn new(
        weights: &mut UnitWeights,
        arch: &Architecture,
        position: Position,
        names: NormNames,
    ) -> Self {
        let Position { layer, prefix, needs_input_grad, is_last } = position;
        let mut norm = |name| Norm::new(weights, arch, &format!("{prefix}.{name}"), arch.hidden);
        let norm_before =
            matches!(layer.norms, Norms::Before | Norms::Both).then(|| norm(names.before));
        let norm_after =
            matches!(layer.norms, Norms::After | Norms::Both).then(|| norm(names.after));
        let scalar = (is_last && layer.has_scalar)
            .then(|| weights.base().any(&format!("{prefix}.{}", arch.names.layer_scalar), &[1]));
        Self {
            norm_before,
            norm_after,
            scale: layer.residual_scale,
            has_own_output: has_own_output(layer),
            write: if layer.norms == Norms::InStreams { Write::Set } else { Write::Add },
            scalar,
            needs_input_grad,
        }
    }

    /// Multiplies the residual stream or its gradient by any scalar.
    fn rescale(&self, ops: &mut Ops, x: Matrix) -> Result<()> {
        let Some(scalar) = self.scalar else { return Ok(()) };
        let factors = ops.weight(scalar);
        ops.run(Op::Groups(GroupOp::Multiply { out: x, x, factors, write: Write::Set }))
    }

    pub fn around<S>(self, sublayer: S, weights: UnitWeights) -> Residual<S> {
        Residual { weights, connection: self, sublayer }
    }
}

impl<S: Sublayer> Residual<S> {
    /// The saved input, whole, and the rest.
    fn buffers(&self, workspace: &mut Workspace) -> (Matrix, ResidualBuffers<S::Buffers>) {
        let first = self.sublayer.first_linear();
        let hidden = first.inputs();
        let input = workspace.saved(hidden);
        let workspace = &mut workspace.tile(workspace.tokens.min(S::TILE));
        let Connection { norm_before, norm_after, has_own_output, .. } = &self.connection;
        let width = |is_needed: bool| if is_needed { hidden } else { 0 };
        let tile = ResidualBuffers {
            sublayer: self.sublayer.buffers(workspace),
            normed: first.activation(workspace.scratch(width(norm_before.is_some())), workspace),
            d_normed: workspace.scratch(width(norm_before.is_some() && !S::HANDS_ON_INPUT)),
            output: match norm_after {
                Some(_) => workspace.saved(hidden),
                None => workspace.scratch(width(*has_own_output)),
            },
            spare: workspace.scratch(width(norm_after.is_some())),
            d_output: workspace.scratch(width(*has_own_output)),
            norm: workspace.norm_scratch(1),
        };
        (input, tile)
    }

    fn for_tile(
        buffers: ResidualBuffers<S::Buffers>,
        tokens: &Range<usize>,
    ) -> ResidualBuffers<S::Buffers> {
        let own = |matrix: Matrix| matrix.row_range(0..tokens.len());
        ResidualBuffers {
            normed: buffers.normed.first_rows(tokens.len()),
            d_normed: own(buffers.d_normed),
            output: own(buffers.output),
            spare: own(buffers.spare),
            d_output: own(buffers.d_output),
            norm: buffers.norm,
            sublayer: S::for_tile(buffers.sublayer, tokens),
        }
    }

    /// The sublayer's input, which is put in `normed` if it has a norm before it.
    fn input(&self, ops: &mut Ops, normed: Activation, x: Matrix) -> Result<Activation> {
        let Some(norm) = &self.connection.norm_before else { return Ok(x.into()) };
        norm.forward(ops, normed, x)?;
        Ok(normed)
    }

    /// The same, put where the units after it find it.
    fn hand_on(&self, ops: &mut Ops, x: Matrix) -> Result<Activation> {
        let out = ops.carry[Carried::ExpertInput];
        if self.connection.norm_before.is_none() {
            return ops.run(Op::Copy { out, x }).map(|()| out.into());
        }
        self.input(ops, out.into(), x)
    }

    /// Turns a tile of `x` into its output, unless the goal is only what is saved. `sublayer` runs the
    /// sublayer, from an input to any output.
    fn forward_tile(
        &self,
        ops: &mut Ops,
        b: ResidualBuffers<S::Buffers>,
        x: Matrix,
        goal: Goal,
        sublayer: impl FnOnce(&mut Ops, Option<Destination>, Activation) -> Result<()>,
    ) -> Result<()> {
        let Connection { ref norm_after, scale, has_own_output, write, .. } = self.connection;
        let input =
            if S::HANDS_ON_INPUT { self.hand_on(ops, x) } else { self.input(ops, b.normed, x) }?;
        if goal == Goal::Saved {
            return sublayer(ops, norm_after.as_ref().map(|_| Destination::set(b.output)), input);
        }
        if !has_own_output {
            return sublayer(ops, Some(Destination { matrix: x, write }), input);
        }
        sublayer(ops, Some(Destination::set(b.output)), input)?;
        let mut output = b.output;
        if let Some(norm) = norm_after {
            norm.forward(ops, b.spare, output)?;
            output = b.spare;
        }
        ops.run(Op::Scale { out: x, x: output, factor: scale, write })?;
        self.connection.rescale(ops, x)
    }

    /// The gradient of the sublayer's output, from that of the residual stream.
    fn output_gradient(
        &self,
        ops: &mut Ops,
        b: ResidualBuffers<S::Buffers>,
        dx: Matrix,
    ) -> Result<Matrix> {
        let Connection { ref norm_after, scale, .. } = self.connection;
        let mut gradient = dx;
        if scale != 1.0 {
            gradient = if norm_after.is_some() { b.spare } else { b.d_output };
            ops.run(Op::Scale { out: gradient, x: dx, factor: scale, write: Write::Set })?;
        }
        let Some(norm) = norm_after else { return Ok(gradient) };
        norm.backward(ops, b.norm, Destination::set(b.d_output), gradient, b.output)?;
        Ok(b.d_output)
    }

    fn backward_tile(
        &self,
        ops: &mut Ops,
        b: ResidualBuffers<S::Buffers>,
        dx: Matrix,
        x: Matrix,
    ) -> Result<()> {
        let Connection { ref norm_before, needs_input_grad, write, .. } = self.connection;
        self.connection.rescale(ops, dx)?;
        let d_output = self.output_gradient(ops, b, dx)?;
        let input =
            if self.sublayer.reads_input() { self.input(ops, b.normed, x)? } else { x.into() };
        let d_input = match norm_before {
            _ if S::HANDS_ON_INPUT => Destination::add(ops.carry[Carried::ExpertInput]),
            None => Destination { matrix: dx, write },
            Some(_) => Destination::set(b.d_normed),
        };
        self.sublayer.backward(
            ops,
            b.sublayer,
            needs_input_grad.then_some(d_input),
            d_output,
            input,
        )?;
        match norm_before {
            _ if !needs_input_grad => Ok(()),
            Some(norm) => norm.backward(ops, b.norm, Destination::add(dx), d_input.matrix, x),
            None if S::HANDS_ON_INPUT => ops.run(Op::Copy { out: dx, x: d_input.matrix }),
            None => Ok(()),
        }
    }

    fn train_tile(
        &self,
        ops: &mut Ops,
        b: ResidualBuffers<S::Buffers>,
        x: Matrix,
        goal: Goal,
    ) -> Result<()> {
        self.forward_tile(ops, b, x, goal, |ops, output, input| {
            self.sublayer.forward(ops, b.sublayer, output, input)
        })
    }
}

impl<S: Sublayer> Unit for Residual<S> {
    fn weights(&self) -> &UnitWeights {
        &self.weights
    }

    fn flops(&self, row_length: f64, fast: f64) -> Flops {
        let flops = self.sublayer.flops(self.connection.needs_input_grad, row_length, fast);
        if self.connection.norm_after.is_none() {
            return flops;
        }
        // The norm's backward pass reads the output, so that is computed for every goal.
        let again = 1.0 - S::TILE as f64 / row_length;
        Flops {
            output: 0.0,
            ..flops.repeating(flops.output - flops.repeated.min(flops.output), again)
        }
    }

    fn reserve(&self, workspace: &mut Workspace) {
        self.buffers(workspace);
    }

    fn forward(&self, ops: &mut Ops, workspace: &mut Workspace, x: Matrix) -> Result<()> {
        let (input, buffers) = self.buffers(workspace);
        let goal = ops.goal;
        ops.save(input, x)?;
        // Only the last tile's values stay saved.
        for tile in
            tiles(x.rows(), S::TILE).filter(|tile| goal != Goal::Saved || tile.end == x.rows())
        {
            self.train_tile(ops, Self::for_tile(buffers, &tile), x.row_range(tile), goal)?;
        }
        Ok(())
    }

    fn backward(&self, ops: &mut Ops, workspace: &mut Workspace, dx: Matrix) -> Result<()> {
        let (input, buffers) = self.buffers(workspace);
        for tile in tiles(dx.rows(), S::TILE).rev() {
            let buffers = Self::for_tile(buffers, &tile);
            let x = input.row_range(tile.clone());
            if tile.end < dx.rows() {
                self.train_tile(ops, buffers, x, Goal::Saved)?;
            }
            self.backward_tile(ops, buffers, dx.row_range(tile), x)?;
        }
        Ok(())
    }

    fn takes(&self) -> Vec<Crossing> {
        self.sublayer.takes()
    }

    fn gives(&self) -> Vec<Crossing> {
        self.sublayer.gives()
    }

    fn cache_width(&self) -> usize {
        self.sublayer.cache_width()
    }

    fn state_bytes(&self, dtype: DType, capacity: usize) -> usize {
        self.sublayer.state_bytes(dtype, capacity)
    }

    fn decode(
        &self,
        ops: &mut Ops,
        workspace: &mut Workspace,
        x: Matrix,
        text: Decoding,
    ) -> Result<()> {
        let (_, buffers) = self.buffers(workspace);
        self.forward_tile(ops, buffers, x, Goal::Output, |ops, output, input| {
            self.sublayer.decode(ops, buffers.sublayer, output, input, text)
        })
    }
}
