//! Lays a case out in one block of memory, runs it, and compares the whole block afterwards.

use std::ops::Range;

use super::OpCheck;
use crate::{
    ALIGN, DType, Device, HostArena, HostBuffer, Matrix, Op, Region, Result, Stream, StreamRole,
    random,
};

/// Room for the largest case, in values of its type.
const BLOCK_VALUES: usize = 1 << 20;
/// Bytes of this value read as NaN in every float type.
const NAN_BYTE: u8 = 0xff;

/// Makes operands in a scene, and gives the operations to run. The last is the one under test.
pub(super) type Case = Box<dyn Fn(&mut Scene) -> Vec<Op>>;

/// Where a matrix's rows lie.
#[derive(Clone, Copy)]
pub(super) enum RowLayout {
    /// End to end.
    Dense,
    /// With gaps of eight elements, or 16 codes, which keep any 16-byte alignment.
    Padded,
    /// From an odd element on, with odd gaps.
    Skewed,
}

/// One case's operands, as an image of the device's memory.
pub(super) struct Scene {
    /// The type of the float operands that are made next.
    pub dtype: DType,
    /// The layout of the operands that are made next.
    pub layout: RowLayout,
    /// Whether results may be infinite or NaN, where the reference's are the same.
    pub overflows: bool,
    region: Region,
    /// In words, so that any element in it is aligned.
    image: Vec<u32>,
    key: u64,
    /// The matrices that may change, each with its limit. Scratch has none.
    outputs: Vec<(Matrix, Option<f32>)>,
}

impl Scene {
    /// A matrix full of NaN.
    pub fn blank(&mut self, rows: usize, cols: usize, dtype: DType) -> Matrix {
        let (before, after) = match self.layout {
            RowLayout::Dense => (0, 0),
            RowLayout::Padded => (8.max(16 / dtype.size()), 0),
            RowLayout::Skewed => (1, 2),
        };
        let stride = before + cols + after;
        let start = self.bytes().len() + ALIGN;
        let end = start + (rows * stride * dtype.size()).next_multiple_of(ALIGN);
        self.image.resize((end + ALIGN) / 4, u32::from_ne_bytes([NAN_BYTE; 4]));
        self.region.slice(start..end).matrix(rows, stride, dtype).col_range(before..before + cols)
    }

    /// A matrix of `value(row, col)`.
    pub fn table(
        &mut self,
        (rows, cols): (usize, usize),
        dtype: DType,
        value: impl Fn(usize, usize) -> f32,
    ) -> Matrix {
        let matrix = self.blank(rows, cols, dtype);
        for (row, range) in self.rows_of(matrix).enumerate() {
            let values: Vec<_> = (0..cols).map(|col| value(row, col)).collect();
            dtype.encode(&values, &mut bytemuck::cast_slice_mut(&mut self.image)[range]);
        }
        matrix
    }

    /// A dense matrix of 8-bit codes, `cols` to a row.
    pub fn codes(&mut self, codes: &[u8], cols: usize, dtype: DType) -> Matrix {
        let layout = std::mem::replace(&mut self.layout, RowLayout::Dense);
        let matrix = self.blank(codes.len() / cols, cols, dtype);
        for (range, row) in self.rows_of(matrix).zip(codes.chunks(cols)) {
            bytemuck::cast_slice_mut(&mut self.image)[range].copy_from_slice(row);
        }
        self.layout = layout;
        matrix
    }

    /// A matrix of values drawn from `±spread`.
    pub fn random(&mut self, rows: usize, cols: usize, spread: f32) -> Matrix {
        self.key = random::bits(self.key, 0);
        let key = self.key;
        let value = |row, col| spread * random::signed(key, (row * cols + col) as u64);
        self.table((rows, cols), self.dtype, value)
    }

    /// Marks a matrix whose result may differ by a rounding or two.
    pub fn output(&mut self, matrix: Matrix) -> Matrix {
        let limit = match matrix.dtype {
            DType::Bf16 => 1.0 / 64.0,
            DType::F16 => 1.0 / 512.0,
            _ => 2e-4,
        };
        self.output_within(matrix, limit)
    }

    /// Marks a matrix whose result may differ by `limit`.
    pub fn output_within(&mut self, matrix: Matrix, limit: f32) -> Matrix {
        self.outputs.push((matrix, Some(limit)));
        matrix
    }

    /// Marks a matrix that may end up holding anything.
    pub fn scratch(&mut self, matrix: Matrix) -> Matrix {
        self.outputs.push((matrix, None));
        matrix
    }

    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.image)
    }

    fn rows_of(&self, matrix: Matrix) -> impl Iterator<Item = Range<usize>> + use<> {
        let first = (matrix.address - self.region.address) as usize;
        let size = matrix.dtype.size();
        let starts = (0..matrix.rows).map(move |row| first + row * matrix.stride * size);
        starts.map(move |start| start..start + matrix.cols * size)
    }
}

/// A case that is laid out for one device.
pub(super) struct Staged {
    scene: Scene,
    ops: Vec<Op>,
}

impl Staged {
    pub fn tested(&self) -> &Op {
        self.ops.last().expect("a case has an operation")
    }
}

/// What a case left behind.
pub(super) struct CaseResult {
    name: &'static str,
    /// The values of each output, and its limit.
    outputs: Vec<(Vec<f32>, f32)>,
    /// Whether the inputs and the gaps are as they were.
    kept_the_rest: bool,
    overflows: bool,
}

impl CaseResult {
    /// A check for each output.
    pub fn compare(&self, expected: &Self) -> impl Iterator<Item = OpCheck> {
        self.outputs.iter().zip(&expected.outputs).map(|((found, limit), (expected, _))| {
            let sound = self.overflows || found.iter().all(|value| value.is_finite());
            let error =
                if self.kept_the_rest && sound { largest_error(found, expected) } else { f32::MAX };
            OpCheck { name: self.name, error, limit: *limit, fault: None }
        })
    }
}

/// Zero only if the bits are the same, those of NaNs aside.
fn largest_error(found: &[f32], expected: &[f32]) -> f32 {
    let finite = || expected.iter().filter(|value| value.is_finite());
    let squares: f64 = finite().map(|&value| f64::from(value).powi(2)).sum();
    let typical = ((squares / finite().count() as f64).sqrt() as f32).max(f32::MIN_POSITIVE);
    let differ = |(a, b): &(&f32, &f32)| a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan());
    let error = |(a, b): (&f32, &f32)| match (a - b).abs() / (b.abs() + typical) {
        error if error.is_finite() => error.max(f32::MIN_POSITIVE),
        _ => f32::MAX,
    };
    found.iter().zip(expected).filter(differ).map(error).fold(0.0, f32::max)
}

/// A device, ready to run cases.
pub(super) struct Bench {
    stream: Box<dyn Stream>,
    region: Region,
    host: HostBuffer,
}

impl Bench {
    pub fn new(device: &dyn Device, dtype: DType) -> Result<Self> {
        let bytes = BLOCK_VALUES * dtype.size();
        let mut arena = HostArena::new(bytes)?;
        // Without the pin, copies are only slower.
        let _ = device.pin(arena.memory());
        let region = device.alloc(bytes)?;
        let stream = device.stream(StreamRole::Compute)?;
        Ok(Self { stream, region, host: arena.take(bytes) })
    }

    pub fn stage(&self, case: &Case, dtype: DType, key: u64) -> Staged {
        let mut scene = Scene {
            dtype,
            layout: RowLayout::Dense,
            overflows: false,
            region: self.region,
            image: vec![],
            key,
            outputs: vec![],
        };
        Staged { ops: case(&mut scene), scene }
    }

    /// `staged` is this bench's.
    pub fn run(&mut self, staged: &Staged) -> Result<CaseResult> {
        let Staged { scene, ops } = staged;
        let region = self.region;
        let length = scene.bytes().len();
        self.host.write(|bytes| bytes[..length].copy_from_slice(scene.bytes()));
        self.stream.upload(region.slice(0..length), &self.host, 0)?;
        let queued = ops.iter().try_for_each(|&op| self.stream.run(op));
        // Even after a refusal, the upload must end before the next case writes its source.
        let downloaded = self.stream.download(&self.host, 0, region.slice(0..length));
        queued.and(downloaded).and(self.stream.record().and_then(|end| end.synchronize()))?;

        self.host.write(|after| {
            let mut outputs = Vec::new();
            for &(matrix, limit) in &scene.outputs {
                let rows = scene.rows_of(matrix).flat_map(|row| matrix.dtype.decode(&after[row]));
                outputs.extend(limit.map(|limit| (rows.collect(), limit)));
            }
            // With the outputs put back, the block must be the one that was uploaded.
            for row in scene.outputs.iter().flat_map(|&(matrix, _)| scene.rows_of(matrix)) {
                after[row.clone()].copy_from_slice(&scene.bytes()[row]);
            }
            let name = staged.tested().name();
            let kept_the_rest = after[..length] == *scene.bytes();
            Ok(CaseResult { name, outputs, kept_the_rest, overflows: scene.overflows })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::{self, Cpu};

    /// The error of a copy that is spoilt by what `extra` makes of its output and its input.
    fn error_with(extra: fn(Matrix, Matrix) -> Option<Op>) -> f32 {
        let device = Cpu::open(cpu::CpuOptions::default()).unwrap();
        let mut bench = Bench::new(&device, DType::F32).unwrap();
        let mut run = |extra: fn(Matrix, Matrix) -> Option<Op>| {
            let case: Case = Box::new(move |scene| {
                let x = scene.random(3, 5, 1.0);
                let out = scene.blank(3, 5, DType::F32);
                let copy = Op::Copy { out: scene.output(out), x };
                [copy].into_iter().chain(extra(out, x)).collect()
            });
            bench.run(&bench.stage(&case, DType::F32, 1)).unwrap()
        };
        run(extra).compare(&run(|_, _| None)).next().unwrap().error
    }

    #[test]
    fn one_wrong_element_or_a_changed_input_shows() {
        assert_eq!(error_with(|_, _| None), 0.0);
        assert!(
            error_with(|out, _| Some(Op::Zero { out: out.row_range(2..3).col_range(4..5) })) > 0.01
        );
        assert_eq!(error_with(|_, x| Some(Op::Zero { out: x.row_range(0..1) })), f32::MAX);
    }

    #[test]
    fn a_nan_is_the_largest_error() {
        assert_eq!(largest_error(&[1.0, f32::NAN, 3.0], &[1.0, 2.0, 3.0]), f32::MAX);
    }

    #[test]
    fn an_overflow_must_be_kept_and_hides_no_other_error() {
        let expected = [f32::INFINITY, f32::NAN, 1.0];
        assert_eq!(largest_error(&expected, &expected), 0.0);
        assert_eq!(largest_error(&[65504.0, f32::NAN, 1.0], &expected), f32::MAX);
        assert_eq!(largest_error(&[f32::INFINITY, 0.0, 1.0], &expected), f32::MAX);
        assert_eq!(largest_error(&[f32::INFINITY, f32::NAN, 2.0], &expected), 0.5);
    }

    #[test]
    fn the_sign_of_zero_counts_where_nothing_may_differ() {
        assert!(largest_error(&[-0.0, 1.0], &[0.0, 1.0]) > 0.0);
    }
}
