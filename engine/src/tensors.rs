//! Where a unit's named tensors lie in its one flat buffer.

use std::ops::Range;

use rpipe_devices::fp8::{RUN, RUN_BYTES};
use rpipe_devices::{ALIGN, DType, Matrix, Region};
use rpipe_offload::BLOCK;

use crate::source::Piece;

// Matrices start at whole blocks, which aligns them in every float type. The same offsets then
// serve for weights, gradients and optimizer state.
const _: () = assert!((BLOCK * DType::Bf16.size()).is_multiple_of(ALIGN));

/// The packed part of a buffer is padded to this many elements, so that its bytes stay aligned.
const PACKED_GRAIN: usize = 8 * RUN;
const _: () = assert!((PACKED_GRAIN / RUN * RUN_BYTES).is_multiple_of(ALIGN));

/// A tensor, by its name and shape in a checkpoint or an adapter.
#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    /// Its place in the buffer.
    pub elements: Range<usize>,
}

/// The contents of one buffer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tensors {
    pub list: Vec<Tensor>,
    /// The buffer's length, padding included.
    pub elements: usize,
    /// Where its packed matrices start, and where they end. They come after all else.
    packed: Option<Range<usize>>,
    trained: bool,
}

/// A matrix in a buffer.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Place {
    start: usize,
    /// If it is packed, where the first such matrix starts.
    packed_from: Option<usize>,
    pub rows: usize,
    pub cols: usize,
    /// Whether that is the buffer of trained weights, rather than of frozen ones.
    pub trained: bool,
}

impl Tensors {
    pub fn trained() -> Self {
        Self { trained: true, ..Self::default() }
    }

    /// Adds matrices of `cols` columns, given by name and rows, stacked into one.
    pub fn stack(
        &mut self,
        parts: impl IntoIterator<Item = (String, usize)>,
        cols: usize,
    ) -> Place {
        let elements = self.add(parts.into_iter().map(|(name, rows)| (name, vec![rows, cols])));
        Place {
            start: elements.start,
            packed_from: None,
            rows: elements.len() / cols,
            cols,
            trained: self.trained,
        }
    }

    /// As [`Tensors::stack`], for a matrix that is stored and sent in 8 bits.
    pub fn pack(&mut self, parts: impl IntoIterator<Item = (String, usize)>, cols: usize) -> Place {
        let first = self.elements.next_multiple_of(RUN);
        let Range { start, end } = self.packed.take().unwrap_or(first..first);
        self.elements = end;
        let place = self.stack(parts, cols);
        self.packed = Some(start..self.elements.next_multiple_of(RUN));
        self.elements = start + (self.elements - start).next_multiple_of(PACKED_GRAIN);
        Place { packed_from: Some(start), ..place }
    }

    /// How many of some `elements` are packed. They are the last.
    pub fn packed_in(&self, elements: Range<usize>) -> usize {
        let first = self.packed.as_ref().map_or(self.elements, |packed| packed.start);
        elements.end.saturating_sub(first.max(elements.start))
    }

    /// The buffer's size, where what is not packed is of `dtype`.
    pub fn bytes(&self, dtype: DType) -> usize {
        let packed = self.packed_in(0..self.elements);
        (self.elements - packed) * dtype.size() + packed / RUN * RUN_BYTES
    }

    /// Adds vectors, given by name and length, joined into one row.
    pub fn row(&mut self, parts: impl IntoIterator<Item = (String, usize)>) -> Place {
        let elements = self.add(parts.into_iter().map(|(name, len)| (name, vec![len])));
        Place {
            start: elements.start,
            packed_from: None,
            rows: 1,
            cols: elements.len(),
            trained: self.trained,
        }
    }

    /// The parts of tensors that lie within some of the buffer's `elements`, to be put from `at` on.
    pub fn overlaps(
        &self,
        elements: Range<usize>,
        at: usize,
    ) -> impl Iterator<Item = (&Tensor, Piece<'_>)> {
        self.list.iter().filter_map(move |tensor| {
            let Range { start: first, end } = tensor.elements;
            let (from, to) = (first.max(elements.start), end.min(elements.end));
            (from < to).then(|| {
                let at = at + from - elements.start;
                (tensor, Piece { name: &tensor.name, elements: from - first..to - first, at })
            })
        })
    }

    /// [`Tensors::overlaps`], without the tensors.
    pub fn pieces(&self, elements: Range<usize>, at: usize) -> impl Iterator<Item = Piece<'_>> {
        self.overlaps(elements, at).map(|(_, piece)| piece)
    }

    fn add(&mut self, parts: impl Iterator<Item = (String, Vec<usize>)>) -> Range<usize> {
        assert!(self.packed.is_none(), "packed matrices come last");
        let (start, mut end) = (self.elements, self.elements);
        for (name, shape) in parts {
            let elements = end..end + shape.iter().product::<usize>();
            end = elements.end;
            self.list.push(Tensor { name, shape, elements });
        }
        self.elements = end.next_multiple_of(BLOCK);
        start..end
    }
}

impl Place {
    /// What one token's product with it costs.
    pub fn flops(self) -> f64 {
        2.0 * (self.rows * self.cols) as f64
    }

    pub fn is_packed(self) -> bool {
        self.packed_from.is_some()
    }

    /// The runs of a packed matrix, in a copy of its buffer.
    pub fn runs(self, buffer: Region, dtype: DType) -> Matrix {
        let first = self.packed_from.expect("only a packed matrix has runs");
        let start = first * dtype.size() + (self.start - first) / RUN * RUN_BYTES;
        let runs = (self.rows * self.cols).div_ceil(RUN);
        buffer.slice(start..buffer.bytes()).matrix(runs, RUN_BYTES, DType::E4M3)
    }

    /// The matrix, in a copy of its buffer in which nothing up to it is packed.
    pub fn within(self, buffer: Region, dtype: DType) -> Matrix {
        buffer.slice(self.start * dtype.size()..buffer.bytes()).matrix(self.rows, self.cols, dtype)
    }
}
