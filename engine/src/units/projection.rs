//! The three matmuls of a projection's own weights, in the model's precision.

use rpipe_devices::Write::Add;
use rpipe_devices::fp8::{MULTIPLE, PEAKS};
use rpipe_devices::{BumpAllocator, DType, Matrix, Op, Packing, Quantized, Region, Scaled, Sums};

use super::activation::Activation;
use super::int8;
use super::matrices::Matrices;
use super::unpacked::{self, Side};
use crate::error::Result;
use crate::pass::{Destination, Ops};
use crate::tensors::{Form, Name, Place, Tensors};

/// `W`, which is `[outputs, inputs]`. Only sums over its width may be in f16: those over tokens, like
/// the head's and the adapters', are f32.
#[derive(Clone, Copy)]
pub(crate) struct Projection {
    pub place: Place,
    /// Whether the place holds `Wᵀ`. Only an expert's does, and experts have passes of their own.
    pub is_transposed: bool,
}

/// Room for the 8-bit factors of one pass. Activations and weights are E4M3, and gradients E5M2.
struct Factors {
    x: Fp8Operand,
    weight: Fp8Operand,
    dy: Fp8Operand,
    /// Only if the weights are trained.
    dy_transposed: Fp8Operand,
    peaks: Matrix,
}

/// Room for a matrix or its transpose.
#[derive(Clone, Copy)]
struct Fp8Operand {
    codes: Region,
    scale: Matrix,
    rows: usize,
    cols: usize,
    dtype: DType,
}

impl Projection {
    /// Adds weights, each with its outputs, to `location`. They lie as they do in files, where MXFP4's codes
    /// are never transposed.
    pub fn new(
        location: &mut Tensors,
        parts: Vec<(Name, usize)>,
        inputs: usize,
        form: Form,
        is_transposed: bool,
    ) -> Self {
        let is_transposed = is_transposed && form != Form::Quantized(Packing::Mxfp4);
        let place = match &parts[..] {
            [(name, outputs)] if is_transposed => {
                location.pack([(name.clone(), inputs)], *outputs, form)
            }
            _ => location.pack(parts, inputs, form),
        };
        Self { place, is_transposed }
    }

    pub fn inputs(self) -> usize {
        if self.is_transposed { self.place.rows } else { self.place.cols }
    }

    pub fn outputs(self) -> usize {
        if self.is_transposed { self.place.cols } else { self.place.rows }
    }

    /// The scratch that its passes need.
    pub fn scratch_bytes(self, tokens: usize, dtype: DType) -> usize {
        match self.place.form {
            Form::Int8 => {
                let trained_tokens = if self.place.trained { tokens } else { 0 };
                int8::product_bytes(self.place, 1, tokens)
                    .max(int8::gradient_bytes(self.place, trained_tokens))
            }
            Form::Fp8 => BumpAllocator::measure(|allocator| self.factors(allocator, tokens)),
            Form::Plain | Form::Quantized(_) => self.place.unpacked_bytes(dtype),
        }
    }

    /// `W` in the model's type, which may take `scratch` if it is quantised.
    pub fn widened(self, ops: &mut Ops, scratch: Region) -> Result<Matrix> {
        Ok(unpacked::widened(ops, Matrices::one(&self.place), scratch)?.get(0))
    }

    /// `y (+)= x·Wᵀ`.
    pub fn forward(
        self,
        ops: &mut Ops,
        scratch: Region,
        to @ Destination { matrix: y, write }: Destination,
        x: Activation,
    ) -> Result<()> {
        if self.place.form == Form::Int8 {
            let weights = (Matrices::one(&self.place), Side::Plain);
            return int8::multiply(ops, scratch, weights, to, x.values, None);
        }
        if self.place.form != Form::Fp8 {
            let a = x.values.into();
            let b = self.widened(ops, scratch)?.t();
            return ops.run(Op::MatMul {
                out: y,
                a,
                b,
                scale: 1.0,
                write,
                sums: Sums::fastest(ops.precision),
            });
        }
        let Factors { x: input, weight, peaks, .. } =
            self.factors(&mut BumpAllocator::new(scratch), x.values.rows());
        let a = input.plain();
        ops.run(x.quantize(input.holding(Some(a), None), peaks))?;
        let b = unpacked::factor(ops, self.place, Side::Plain, weight.plain(), peaks)?;
        ops.run(Op::ScaledMatMul { out: y, a, b, write })
    }

    /// Adds `dyᵀ·x` to the gradient if `W` is trained, and `dx (+)= dy·W` if that is wanted.
    pub fn backward(
        self,
        ops: &mut Ops,
        scratch: Region,
        dx: Option<Destination>,
        dy: Activation,
        x: Activation,
    ) -> Result<()> {
        let gradient = self.place.trained.then(|| ops.gradient(self.place)).transpose()?;
        if self.place.form == Form::Fp8 {
            return self.backward_in_fp8(ops, scratch, dx, gradient, dy, x);
        }
        if self.place.form == Form::Int8 {
            if let Some(gradient) = gradient {
                int8::add_gradient(ops, scratch, gradient, dy.values, x.values)?;
            }
            let weights = (Matrices::one(&self.place), Side::Transposed);
            return dx
                .map_or(Ok(()), |dx| int8::multiply(ops, scratch, weights, dx, dy.values, None));
        }
        if let Some(gradient) = gradient {
            ops.matmul(gradient, Add, 1.0, dy.values.t(), x.values)?;
        }
        let Some(Destination { matrix: out, write }) = dx else { return Ok(()) };
        let a = dy.values.into();
        let b = self.widened(ops, scratch)?.into();
        ops.run(Op::MatMul { out, a, b, scale: 1.0, write, sums: Sums::fastest(ops.precision) })
    }

    fn backward_in_fp8(
        self,
        ops: &mut Ops,
        scratch: Region,
        dx: Option<Destination>,
        gradient: Option<Matrix>,
        dy: Activation,
        x: Activation,
    ) -> Result<()> {
        let room @ Factors { peaks, .. } =
            self.factors(&mut BumpAllocator::new(scratch), dy.values.rows());
        let plain = dx.map(|_| room.dy.plain());
        let transposed = gradient.map(|_| room.dy_transposed.transposed());
        if plain.or(transposed).is_some() {
            ops.run(dy.quantize(room.dy.holding(plain, transposed), peaks))?;
        }
        if let Some((out, a)) = gradient.zip(transposed) {
            let b = room.x.transposed();
            ops.run(x.quantize(room.x.holding(None, Some(b)), peaks))?;
            ops.run(Op::ScaledMatMul { out, a, b, write: Add })?;
        }
        let Some((Destination { matrix: out, write }, a)) = dx.zip(plain) else { return Ok(()) };
        let b =
            unpacked::factor(ops, self.place, Side::Transposed, room.weight.transposed(), peaks)?;
        ops.run(Op::ScaledMatMul { out, a, b, write })
    }

    fn factors(self, allocator: &mut BumpAllocator, tokens: usize) -> Factors {
        let Place { rows: outputs, cols: inputs, trained, .. } = self.place;
        let mut factor = |(rows, cols): (usize, usize), dtype| Fp8Operand {
            codes: allocator.region(rows.next_multiple_of(MULTIPLE) * cols),
            scale: allocator.matrix(1, 1, DType::F32),
            rows,
            cols,
            dtype,
        };
        let dy = factor((tokens, outputs), DType::E5M2);
        let second = factor((if trained { tokens } else { 0 }, outputs), DType::E5M2);
        Factors {
            x: factor((tokens, inputs), DType::E4M3),
            weight: factor((outputs, inputs), DType::E4M3),
            dy,
            dy_transposed: Fp8Operand { codes: second.codes, ..dy },
            peaks: allocator.matrix(1, PEAKS, DType::F32),
        }
    }
}

impl Fp8Operand {
    fn plain(self) -> Scaled {
        Scaled { codes: self.codes.matrix(self.rows, self.cols, self.dtype), scale: self.scale }
    }

    fn transposed(self) -> Scaled {
        let padded = self.rows.next_multiple_of(MULTIPLE);
        Scaled { codes: self.codes.matrix(self.cols, padded, self.dtype), scale: self.scale }
    }

    fn holding(self, plain: Option<Scaled>, transposed: Option<Scaled>) -> Quantized {
        let [plain, transposed] = [plain, transposed].map(|form| form.map(|form| form.codes));
        Quantized { rows: self.rows, plain, transposed, scale: self.scale }
    }
}
